package connectx

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

type gid [16]byte

func (g gid) addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// A gidType is an enum ib_uverbs_gid_type.
type gidType uint32

const (
	gidInfiniBand gidType = iota
	gidRoCEv1
	gidRoCEv2
)

type gidEntry struct {
	gid  gid // zero in an empty slot
	kind gidType
}

type port struct {
	dev       *device
	number    uint8
	up        bool   // the link is
	lid       uint16 // on InfiniBand, 0 until the subnet manager gives one
	mtu       uint8  // an enum ib_mtu
	pkeys     []uint16
	gids      []gidEntry
	mac       [6]byte
	link      netlink.Link
	first     [3]netip.Addr // link-local, IPv4, IPv6
	addresses []netip.Prefix
	counters  portCounters
}

// newPort gives each port a subnet of its own, so that routes are unambiguous.
func newPort(d *device, number uint8) (p *port, err error) {
	n := uint8(2*d.index) + number
	p = &port{dev: d, number: number, up: true, mac: [6]byte{0x02, 0xc5, 0, 0, uint8(d.index), number}}
	linkLocal := gid{0xfe, 0x80, 8: p.mac[0] ^ 2, p.mac[1], p.mac[2], 0xff, 0xfe, p.mac[3], p.mac[4], p.mac[5]}
	p.first = [3]netip.Addr{linkLocal.addr(), netip.AddrFrom4([4]byte{10, 55, n, 1}), netip.AddrFrom16(gid{0xfd, 0x55, 7: n, 15: 1})}
	name := fmt.Sprintf("roce%dp%d", d.index, number)
	if p.roce() {
		p.mtu, p.pkeys, p.gids = mtu1024, []uint16{0xffff}, make([]gidEntry, 255)
	} else {
		name = fmt.Sprintf("ib%dp%d", d.index, number)
		// The default partition, a second one, and limited membership of that.
		p.mtu, p.lid, p.pkeys = mtu4096, 0x10+uint16(n), []uint16{0xffff, 0x8001, 0x0001, 0x8002, 0, 0, 0, 0}
		// A slot without a GUID still reads as the subnet prefix.
		p.gids = slices.Repeat([]gidEntry{{gid: gid{0xfe, 0x80}}}, 8)
		be.PutUint64(p.gids[0].gid[8:], d.guid+uint64(number))
	}
	p.link, err = addInterface(name, p.mac[:], p.interfaceMTU())
	for i, bits := range []int{64, 24, 64} {
		if err == nil {
			err = p.addAddress(netip.PrefixFrom(p.first[i], bits))
		}
	}
	return p, err
}

const (
	mtu256  = 1
	mtu1024 = 3
	mtu4096 = 5
)

func mtuBytes(mtu uint8) uint64 { return 128 << mtu }

func (p *port) roce() bool { return p.dev.layer == RoCE }

func (p *port) needsGRH() bool { return p.roce() || p.dev.m.config.VirtualFunction }

// gid follows rdma_get_gid_attr.
func (p *port) gid(index uint32) (gidEntry, error) {
	if index >= uint32(len(p.gids)) {
		return gidEntry{}, unix.EINVAL
	}
	if p.gids[index].gid == (gid{}) {
		return gidEntry{}, unix.ENODATA
	}
	return p.gids[index], nil
}

// A portState is an enum ib_port_state.
type portState uint8

const (
	portDown   portState = 1
	portInit   portState = 2
	portActive portState = 4
)

func (p *port) state() portState {
	switch {
	case !p.up:
		return portDown
	case !p.roce() && p.lid == 0:
		return portInit
	}
	return portActive
}

// change applies a change to the port, and then gives the events, followed by
// that of the port's new state.
func (p *port) change(apply func(), events ...asyncEvent) error {
	was := p.state()
	apply()
	if now := p.state(); now == portActive && was != portActive {
		events = append(events, eventPortActive)
	} else if now != portActive && was == portActive {
		events = append(events, eventPortError)
	}
	err := p.publish()
	for _, event := range events {
		p.dev.announce(event, uint64(p.number))
	}
	return err
}

func (p *port) setUp(up bool) error {
	if p.up && !up {
		p.counters.linkDowned++
	}
	return p.change(func() { p.up = up })
}

func (p *port) setLID(lid uint16) error {
	if p.roce() || lid >= firstMulticastLID {
		return errors.New("only an InfiniBand port has a LID, which is below 0xc000")
	}
	return p.change(func() { p.lid = lid }, eventLIDChange)
}

func (p *port) setPKey(index int, key uint16) error {
	if p.roce() || index < 0 || index >= len(p.pkeys) {
		return fmt.Errorf("the port has no P_Key %d that can change", index)
	}
	return p.change(func() { p.pkeys[index] = key }, eventPKeyChange)
}

// reregister gives the event with which a new subnet manager takes over.
func (p *port) reregister() error {
	if p.roce() {
		return errors.New("only InfiniBand has a subnet manager")
	}
	return p.change(func() {}, eventClientReregister)
}

func (p *port) setMTU(bytes uint64) error {
	if bytes != 1024 && bytes != 2048 && bytes != 4096 {
		return fmt.Errorf("an MTU is 1024, 2048 or 4096, not %d", bytes)
	}
	p.mtu = uint8(log2(bytes / 128))
	return errors.Join(netlink.LinkSetMTU(p.link, p.interfaceMTU()), p.publish())
}

// interfaceMTU is IPoIB's usual one, or else one from which iboe_get_mtu derives the port's.
func (p *port) interfaceMTU() int {
	if !p.roce() {
		return 2044
	}
	return max(1500, int(mtuBytes(p.mtu))+104)
}

// setMAC leaves the port's addresses and GIDs as they are, as when they move to another card.
func (p *port) setMAC(mac []byte) error {
	if !p.roce() || len(mac) != len(p.mac) {
		return errors.New("only a RoCE port has a MAC address, of 6 bytes")
	}
	err := netlink.LinkSetHardwareAddr(p.link, mac)
	if err != nil {
		return err
	}
	p.mac = [6]byte(mac)
	return p.publish()
}

func (p *port) setGID(index int, entry gidEntry) error {
	p.gids[index] = entry
	err := p.publishGID(index)
	p.dev.announce(eventGIDChange, uint64(p.number))
	return err
}

// addAddress gives a RoCE port a v1 and a v2 entry in the first free slots.
func (p *port) addAddress(prefix netip.Prefix) error {
	err := netlink.AddrAdd(p.link, netlinkAddress(prefix))
	if err != nil {
		return fmt.Errorf("add %v to %s: %w", prefix, p.link.Attrs().Name, err)
	}
	p.addresses = append(p.addresses, prefix)
	for _, kind := range []gidType{gidRoCEv1, gidRoCEv2} {
		if kind == gidRoCEv2 && p.dev.m.config.RoCEv1Only {
			break
		}
		if free := slices.Index(p.gids, gidEntry{}); free >= 0 {
			err = errors.Join(err, p.setGID(free, gidEntry{prefix.Addr().As16(), kind}))
		}
	}
	return err
}

func (p *port) removeAddress(prefix netip.Prefix) error {
	err := netlink.AddrDel(p.link, netlinkAddress(prefix))
	if err != nil {
		return fmt.Errorf("remove %v from %s: %w", prefix, p.link.Attrs().Name, err)
	}
	p.addresses = slices.DeleteFunc(p.addresses, func(a netip.Prefix) bool { return a == prefix })
	for i, entry := range p.gids {
		if entry.gid == prefix.Addr().As16() {
			err = errors.Join(err, p.setGID(i, gidEntry{}))
		}
	}
	return err
}
