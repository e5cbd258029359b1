package connectx

import (
	"math"
	"math/bits"

	"golang.org/x/sys/unix"
)

// deviceAttr is struct ib_uverbs_query_device_resp.
type deviceAttr struct {
	Firmware, NodeGUID, ImageGUID, MaxMRSize, PageSizes               uint64
	Vendor, Part, _, QPs, QPWRs, Flags, SGEs, ReadSGEs, CQs, CQEs     uint32
	MRs, PDs, ResponderReads, _, TotalReads, InitiatorReads, _        uint32
	Atomics, _, _, MWs, _, _, Groups, GroupMembers, TotalMembers, AHs uint32
	_, _, SRQs, SRQWRs, SRQSGEs                                       uint32
	PKeys                                                             uint16
	AckDelay, Ports                                                   uint8
	_                                                                 uint32
}

// queryDevice follows mlx5_ib_query_device.
func queryDevice(c *call, _ *responseOnly, resp *deviceAttr) error {
	const (
		// The counters of bad keys, a changeable port, port events, an image
		// GUID, RNR NAKs, windows, memory extensions and windows of type 2B.
		flags     = 1<<1 | 1<<2 | 1<<5 | 1<<10 | 1<<11 | 1<<12 | 1<<17 | 1<<21 | 1<<24
		atomicHCA = 1
		// mlx5_ib_calc_max_qp_wr allows 256 bytes for each request.
		maxWRs = maxQueueEntries * blockSize / 256
	)
	d := c.dev
	guid := bits.ReverseBytes64(d.nodeGUID())
	*resp = deviceAttr{
		Firmware: firmwareVersion, NodeGUID: guid, ImageGUID: guid, MaxMRSize: math.MaxUint64, PageSizes: ^uint64(4095),
		Vendor: 0x02c9, Part: d.partID(), QPs: maxQPs, QPWRs: maxWRs, Flags: flags, SGEs: 30, ReadSGEs: 30,
		CQs: 1 << 24, CQEs: maxCQEntries - 1, MRs: 1 << 24, PDs: 1 << 23, MWs: 1 << 24, AHs: math.MaxInt32,
		ResponderReads: maxReadsAtomics, InitiatorReads: maxReadsAtomics, TotalReads: maxReadsAtomics * maxQPs, Atomics: atomicHCA,
		Groups: 1 << 21, GroupMembers: maxGroupMembers, TotalMembers: maxGroupMembers << 21,
		SRQs: 1 << 23, SRQWRs: maxQueueEntries - 1, SRQSGEs: maxRecvWQEBytes/segmentSize - 1,
		PKeys: uint16(len(d.ports[0].pkeys)), AckDelay: 16, Ports: uint8(len(d.ports)),
	}
	return nil
}

type extendedDeviceAttr struct {
	Base                     deviceAttr
	CompMask, Length         uint32
	Paging                   uint64
	RCPaging, _, UDPaging, _ uint32
	_                        [16]byte
	Flags                    uint64
	_                        [72]byte
}

func queryDeviceExtended(c *call, req *struct{ CompMask, Reserved uint32 }, resp *extendedDeviceAttr) error {
	if req.CompMask != 0 || req.Reserved != 0 {
		return unix.EINVAL
	}
	if !allZero(c.driverIn) || c.driverOut.length > 0 && c.driverOut.length < 8 {
		return c.refuse(unix.EINVAL, "driver data is given, or room for less than 8 bytes")
	}
	_ = queryDevice(c, nil, &resp.Base)
	resp.Length, resp.Flags = c.responseLength, uint64(resp.Base.Flags)
	const explicitAndImplicit, allOperations, send = 3, 0x3f, 1
	resp.Paging, resp.RCPaging, resp.UDPaging = explicitAndImplicit, allOperations, send
	return c.driverResponse([2]uint32{0, 8}) // none of the vendor's extensions
}

type queryPortRequest struct {
	_    uint64
	Port uint8
	_    [7]byte
}

// portAttr is struct ib_uverbs_query_port_resp.
type portAttr struct {
	Capabilities, MaxMessage, _, _, GIDs                  uint32
	PKeys, LID, SMLID                                     uint16
	State, MaxMTU, ActiveMTU, _, VLs, _, SubnetTimeout, _ uint8
	Width, Speed, PhysicalState, LinkLayer, Flags, _      uint8
}

func queryPort(c *call, req *queryPortRequest, resp *portAttr) error {
	const (
		capCM, capIPBasedGIDs = 1 << 16, 1 << 26
		width4X, speedEDR     = 2, 32
	)
	p := c.dev.port(req.Port)
	if p == nil {
		return unix.EINVAL
	}
	*resp = portAttr{
		Capabilities: capCM, MaxMessage: maxMessage, GIDs: uint32(len(p.gids)), PKeys: uint16(len(p.pkeys)), LID: p.lid,
		State: uint8(p.state()), PhysicalState: 5, MaxMTU: mtu4096, ActiveMTU: p.mtu, Width: width4X, Speed: speedEDR,
	}
	if p.roce() {
		resp.LinkLayer = 2
		resp.Capabilities |= capIPBasedGIDs
	} else {
		resp.LinkLayer, resp.SMLID, resp.VLs, resp.SubnetTimeout = 1, 1, 3, 18
	}
	if p.needsGRH() {
		resp.Flags = 1
	}
	if !p.up {
		resp.PhysicalState = 3
	}
	return nil
}

// gidAttr is struct ib_uverbs_gid_entry.
type gidAttr struct {
	GID         gid
	Index, Port uint32
	Type        gidType
	Ifindex     uint32
}

func (p *port) gidAttr(index uint32) (gidAttr, error) {
	entry, err := p.gid(index)
	a := gidAttr{GID: entry.gid, Index: index, Port: uint32(p.number), Type: entry.kind}
	if p.roce() {
		a.Ifindex = uint32(p.link.Attrs().Index)
	}
	return a, err
}

func queryGIDEntry(b *bundle) error {
	p := b.dev.port(uint8(min(b.value(0), 0xff)))
	if p == nil || b.value(1) > math.MaxUint32 || b.value(2) != 0 {
		return unix.EINVAL
	}
	entry, err := p.gidAttr(b.value32(1))
	if err == nil {
		b.putStruct(3, entry)
	}
	return err
}

func queryGIDTable(b *bundle) error {
	size, room := b.value(0), b.buffer(2).length
	if b.value(1) != 0 || size == 0 || room == 0 || room%size != 0 {
		return unix.EINVAL
	}
	var table []byte
	for _, p := range b.dev.ports {
		for i := range p.gids {
			entry, err := p.gidAttr(uint32(i))
			if err == nil {
				table = append(table, append(encode(entry), make([]byte, size)...)[:size]...)
			}
		}
	}
	if uint64(len(table)) > room {
		return unix.EINVAL
	}
	b.put(2, table)
	b.put(3, uint64(len(table))/size)
	return nil
}
