package connectx

import (
	"errors"
	"fmt"
	"net"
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
	firmwareVersion  = 16<<32 | 35<<16
	firmwareText     = "16.35.0000"
)

// guidBatches differ in their first bit, so that an empty GID slot has a longer
// prefix in common with the first device's GID than the second device's GID has.
var guidBatches = [2]uint64{0x02c5000300000000, 0x82c5000300000000}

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

func newDevice(m *model, index int, layer LinkLayer) (*device, error) {
	d := &device{
		m: m, index: index, layer: layer, name: fmt.Sprintf("mlx5_%d", index), node: fmt.Sprintf("%s/uverbs%d", nodeDir, index),
		guid: guidBatches[index%2] | uint64(index+1)<<8,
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

// nodeGUID is the GUID that the device reports. Its ports' GIDs are always their own.
func (d *device) nodeGUID() uint64 {
	if d.m.config.ZeroGUIDs {
		return 0
	}
	return d.guid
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
			LinkLocal: p.first[0], Addr: p.first[1], Addr6: p.first[2], LID: p.lid, PKeys: p.pkeys, MTU: int(mtuBytes(p.mtu)), Up: p.state() == portActive,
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
