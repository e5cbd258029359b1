package uverbs

import (
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// Counters holds the kernel's counters of a port by name. They count for all
// processes together, and each driver has its own.
type Counters struct {
	_ [0]func()
	// Port holds InfiniBand's standard ones, such as "port_rcv_errors". They come
	// from sysfs, and are missing outside the initial network namespace.
	Port map[string]uint64
	// Hardware holds the driver's, which `rdma statistic` shows. They come from
	// RDMA netlink, or else from sysfs.
	Hardware map[string]uint64
}

// Counters reads a port's counters. A set that the driver lacks is empty.
func (d *Device) Counters(port int) (c Counters, err error) {
	err = d.command("read the counters", func() error {
		if err := d.checkPort(port); err != nil {
			return err
		}
		var portErr, hardwareErr error
		c.Port, portErr = sysfsCounters(filepath.Join(portDir(d.name, port), "counters"))
		if index := d.shared().Index; index >= 0 {
			c.Hardware, hardwareErr = netlinkCounters(index, port)
		} else {
			c.Hardware, hardwareErr = sysfsCounters(filepath.Join(portDir(d.name, port), "hw_counters"))
		}
		return errors.Join(portErr, hardwareErr)
	})
	return c, err
}

func sysfsCounters(dir string) (map[string]uint64, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	counters := map[string]uint64{}
	for _, entry := range entries {
		// One that the port lacks cannot be read, and "lifespan" is a setting.
		if n, err := readSysfsNumber(dir, entry.Name()); err == nil && entry.Name() != "lifespan" {
			counters[entry.Name()] = n
		}
	}
	return counters, err
}

func netlinkCounters(device, port int) (map[string]uint64, error) {
	replies, err := sys.AskRDMANetlink(abi.NetlinkGetStats, sys.NetlinkAttrs{
		abi.NetlinkDeviceIndex: binary.NativeEndian.AppendUint32(nil, uint32(device)),
		abi.NetlinkPortIndex:   binary.NativeEndian.AppendUint32(nil, uint32(port)),
	})
	if errors.Is(err, sys.EINVAL) { // the driver keeps none
		return nil, nil
	} else if err != nil || len(replies) == 0 {
		return nil, err
	}
	entries, err := sys.ParseNetlinkList(replies[0][abi.NetlinkCounters])
	counters := map[string]uint64{}
	for _, entry := range entries {
		counters[entry.Text(abi.NetlinkCounterName)] = entry.Number(abi.NetlinkCounterValue)
	}
	return counters, err
}
