package connectx

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// The capabilities are those that a ConnectX-5 commonly reports.
const (
	maxQPs           = 1 << 18
	maxQueueEntries  = 1 << 15 // WQE blocks of a send queue, and entries of a receive queue or SRQ
	maxCQEntries     = 1 << 22
	maxSendWQEBytes  = 1024
	maxRecvWQEBytes  = 512
	maxReadsAtomics  = 16
	maxMessage       = 1 << 30
	maxGroupMembers  = 240
	completionQueues = 4 // completion vectors
	firmwareVersion  = 16<<32 | 35<<16 | 0
	firmwareText     = "16.35.0000"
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

type deviceState int

const (
	working deviceState = iota
	broken              // after a fatal error
	removed
)

type device struct {
	m          *model
	index      int
	name, node string
	rdev, guid uint64
	layer      LinkLayer
	ports      []*port
	state      deviceState

	qps    map[uint32]*qp
	cqs    map[uint32]*cq
	keys   map[uint32]*mkey // by the key's upper 24 bits
	groups map[gid][]*qp
	// The last number of each kind. A number is not used again soon, and no two
	// kinds start alike, so that a provider cannot confuse them unnoticed.
	lastQPN, lastCQN, lastSRQN, lastKey, lastPDN, lastUAR uint32
}

type port struct {
	dev       *device
	number    uint8
	up        bool
	lid       uint16
	mtu       uint8 // an enum ib_mtu
	pkeys     []uint16
	gids      []gidEntry
	mac       [6]byte
	link      netlink.Link
	first     [3]netip.Addr // link-local, IPv4, IPv6
	addresses []netip.Prefix
}

func newDevice(m *model, index int, layer LinkLayer) (*device, error) {
	d := &device{
		m: m, index: index, layer: layer, name: fmt.Sprintf("mlx5_%d", index), node: fmt.Sprintf("%s/uverbs%d", nodeDir, index),
		guid: 0x02c5000300000000 | uint64(index+1)<<8,
		qps:  map[uint32]*qp{}, cqs: map[uint32]*cq{}, keys: map[uint32]*mkey{}, groups: map[gid][]*qp{},
		lastQPN: 0x100 + uint32(index)<<12, lastCQN: firstCQN, lastSRQN: 0x800, lastKey: 0x1000, lastPDN: 0x10, lastUAR: 0x40,
	}
	for number := uint8(1); number == 1 || number == 2 && m.config.TwoPorts; number++ {
		p, err := newPort(d, number)
		if err != nil {
			return nil, err
		}
		d.ports = append(d.ports, p)
	}
	return d, d.publish()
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
	p.link, err = addInterface(name, p.mac[:])
	for i, bits := range []int{64, 24, 64} {
		if err == nil {
			err = p.addAddress(netip.PrefixFrom(p.first[i], bits))
		}
	}
	return p, err
}

func (d *device) partID() uint32 {
	if d.m.config.VirtualFunction {
		return 0x1018
	}
	return 0x1017
}

// port returns nil for a number that the device does not have.
func (d *device) port(number uint8) *port {
	if number == 0 || int(number) > len(d.ports) {
		return nil
	}
	return d.ports[number-1]
}

// nextNumber advances last to a 24-bit number that is not in use.
func nextNumber[T any](last *uint32, used map[uint32]*T) uint32 {
	for {
		*last++
		if *last >= 0xffffff {
			*last = 0x100
		}
		if used[*last] == nil {
			return *last
		}
	}
}

func (d *device) describe() DeviceInfo {
	info := DeviceInfo{Name: d.name, Node: d.node, LinkLayer: d.layer}
	for _, p := range d.ports {
		info.Ports = append(info.Ports, PortInfo{
			Netdev: p.link.Attrs().Name, Ifindex: p.link.Attrs().Index, MAC: net.HardwareAddr(p.mac[:]).String(),
			LinkLocal: p.first[0], Addr: p.first[1], Addr6: p.first[2], LID: p.lid, PKeys: p.pkeys, MTU: int(mtuBytes(p.mtu)), Up: p.up,
		})
	}
	return info
}

// announce gives an event to every context of the device.
func (d *device) announce(event asyncEvent, element uint64) {
	for _, c := range d.m.contexts {
		if c.dev == d {
			for _, f := range c.asyncFiles {
				f.post(nil, asyncEventBytes(element, event))
			}
		}
	}
}

// fail follows mlx5_ib_handle_internal_error, which flushes nothing for user queues.
func (d *device) fail() error {
	if d.state != working {
		return fmt.Errorf("%s has stopped already", d.name)
	}
	d.state = broken
	d.announce(eventDeviceFatal, 0)
	return nil
}

// remove follows ib_uverbs_free_hw_resources.
func (d *device) remove() error {
	if d.state == removed {
		return fmt.Errorf("%s has been removed already", d.name)
	}
	d.state = removed
	err := d.unpublish()
	d.announce(eventDeviceFatal, 0)
	for _, c := range d.m.contexts {
		if c.dev == d {
			c.disassociate()
		}
	}
	return err
}

func (d *device) restore() (err error) {
	if d.state == working {
		return fmt.Errorf("%s has not stopped", d.name)
	}
	if d.state == broken {
		err = d.remove()
	}
	d.state = working
	return errors.Join(err, d.publish())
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

func (p *port) setUp(up bool) error {
	if p.up == up {
		return nil
	}
	p.up = up
	err := p.publish()
	event := eventPortError
	if up {
		event = eventPortActive
	}
	p.dev.announce(event, uint64(p.number))
	return err
}

func (p *port) setLID(lid uint16) error {
	if p.roce() || lid == 0 || lid >= firstMulticastLID {
		return errors.New("only an InfiniBand port has a LID, from 1 to 0xbfff")
	}
	p.lid = lid
	err := p.publish()
	p.dev.announce(eventLIDChange, uint64(p.number))
	return err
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
