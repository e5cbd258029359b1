package uverbs

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// GID is a port's global address. On RoCE it is an IPv6 address, or an IPv4
// one in mapped form, so netip.Addr.As16 converts to it.
type GID [16]byte

// Addr returns the GID as an IP address, IPv4 if it is a mapped one.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// String formats the GID as an IP address.
func (g GID) String() string { return g.Addr().String() }

// GIDType is the framing that packets from a GID use.
type GIDType uint8

// The GID types.
const (
	GIDTypeIB GIDType = iota
	GIDTypeRoCEv1
	GIDTypeRoCEv2
)

// String returns the type's usual name.
func (t GIDType) String() string {
	return enumName("GIDType", []string{"IB", "RoCE v1", "RoCE v2"}, int(t))
}

// GIDEntry is a filled entry of a port's GID table. An address can come back
// at another index after its link was down.
type GIDEntry struct {
	_     [0]func()
	GID   GID
	Index int
	Type  GIDType
	// Ifindex is the network interface that has the address, numbered in that
	// interface's own namespace, or zero.
	Ifindex int
}

// isPlaceholder reports an unused slot of an InfiniBand port, which the kernel lists
// as the subnet prefix with no GUID.
func (e *GIDEntry) isPlaceholder() bool {
	return e.Type == GIDTypeIB && [8]byte(e.GID[8:]) == [8]byte{}
}

func gidEntry(e abi.GIDEntry) GIDEntry {
	return GIDEntry{GID: e.GID, Index: int(e.Index), Type: GIDType(e.Type), Ifindex: int(e.Ifindex)}
}

// GIDs returns the filled entries of a port's GID table, by index.
func (d *Device) GIDs(port int) (entries []GIDEntry, err error) {
	byIoctl := func() error {
		all, err := d.conn.QueryGIDTable()
		for _, e := range all {
			if entry := gidEntry(e); int(e.Port) == port && !entry.isPlaceholder() {
				entries = append(entries, entry)
			}
		}
		return err
	}
	bySysfs := func(attr abi.Port) error {
		entries = nil
		for index := range int(attr.GIDTableLen) {
			switch entry, err := sysfsGID(d.name, port, index, LinkLayer(attr.LinkLayer)); {
			case err == nil:
				entries = append(entries, entry)
			case !errors.Is(err, ErrNoGID):
				return err
			}
		}
		return nil
	}
	err = d.command("read the GID table", func() error { return d.queryGIDs(port, byIoctl, bySysfs) })
	return entries, err
}

// GID returns one entry of a port's GID table. An empty one gives [ErrNoGID].
func (d *Device) GID(port, index int) (entry GIDEntry, err error) {
	err = d.command("read a GID", func() error {
		entry, err = d.gid(port, index)
		return err
	})
	return entry, err
}

// gid needs the device to stay open.
func (d *Device) gid(port, index int) (entry GIDEntry, err error) {
	err = d.queryGIDs(port, func() error {
		if err := checkRange("GID index", index, 0, 1<<31-1); err != nil {
			return err
		}
		e, err := d.conn.QueryGID(uint8(port), uint32(index))
		entry = gidEntry(e)
		if err == sys.ENODATA || err == sys.EINVAL || err == nil && entry.isPlaceholder() {
			return ErrNoGID
		}
		return err
	}, func(attr abi.Port) (err error) {
		if index < 0 || index >= int(attr.GIDTableLen) {
			return ErrNoGID
		}
		entry, err = sysfsGID(d.name, port, index, LinkLayer(attr.LinkLayer))
		return err
	})
	if errors.Is(err, ErrNoGID) {
		err = fmt.Errorf("%w at index %d of port %d", err, index, port)
	}
	return entry, err
}

// queryGIDs asks by ioctl where that works, on either route: the write
// interface has no GID query. Sysfs is the only other source.
func (d *Device) queryGIDs(port int, byIoctl func() error, bySysfs func(abi.Port) error) error {
	if err := d.checkPort(port); err != nil {
		return err
	}
	ioctlErr := d.ioctlErr
	if ioctlErr == nil {
		ioctlErr = byIoctl()
		if !errors.Is(ioctlErr, sys.EPROTONOSUPPORT) {
			return ioctlErr
		}
	}
	attr, err := d.conn.QueryPort(uint8(port))
	if err != nil {
		return err
	}
	err = bySysfs(attr)
	if err != nil && !errors.Is(err, ErrNoGID) {
		return fmt.Errorf("GIDs come from the ioctl, which failed (%w), or from sysfs: %w; "+
			"allow the ioctl or mount /sys", ioctlErr, err)
	}
	return err
}

// host is the provider.Host of a device.
type host struct{ *Device }

func (h host) IsRoCEv2(port, index int) (bool, error) {
	entry, err := h.gid(port, index)
	return entry.Type == GIDTypeRoCEv2, err
}
