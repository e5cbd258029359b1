package mlx5

import (
	"encoding/binary"
	"math/rand/v2"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// The offsets in an address vector. A send fills in the Q_Key and the QP's number.
const (
	avQKey         = 0
	avQPN          = 8
	avLevel        = 12 // below the rate
	avPathBits     = 13
	avLID          = 14 // the UDP source port on RoCE v2
	avMAC          = 20
	avTrafficClass = 26
	avHopLimit     = 27
	avRoute        = 28
	avGID          = 32

	avExtended = 1 << 31 // beside the QP's number: the vector has all 48 bytes
	avHasGRH   = 1 << 30 // in the route, and reserved on RoCE

	flowLabelMask = 1<<20 - 1
)

// NewAH needs the kernel only on RoCE, to find the next hop's MAC address.
func (c *context) NewAH(pd abi.Handle, attr abi.AHAttr) (provider.AH, error) {
	var ah provider.AH
	link, err := c.linkOf(attr.Port)
	if err != nil {
		return ah, err
	}
	if link.needsGRH && attr.IsGlobal == 0 {
		return ah, invalid("port %d needs a GID in every address", attr.Port)
	}
	v := ah.Vector[:]
	v[avLevel] = rateCode(attr.StaticRate) << 4
	if attr.IsGlobal != 0 {
		route := uint32(attr.SGIDIndex)<<20 | attr.FlowLabel&flowLabelMask
		if !link.roce {
			route |= avHasGRH
		}
		v[avTrafficClass], v[avHopLimit] = attr.TrafficClass, attr.HopLimit
		binary.BigEndian.PutUint32(v[avRoute:], route)
		copy(v[avGID:], attr.DGID[:])
	}
	if !link.roce {
		v[avLevel] |= attr.SL & 0xf
		v[avPathBits] = attr.SrcPathBits & 0x7f
		binary.BigEndian.PutUint16(v[avLID:], attr.DLID)
		return ah, nil
	}
	v[avLevel] |= attr.SL & 7 << 1
	overUDP, err := c.host.IsRoCEv2(int(attr.Port), int(attr.SGIDIndex))
	if err != nil {
		return ah, err
	}
	if overUDP {
		binary.BigEndian.PutUint16(v[avLID:], sourcePort(attr.FlowLabel&flowLabelMask))
	}
	var resp ahResp
	ah.Handle, err = c.conn.CreateAH(pd, attr, abi.DriverData{Out: abi.Bytes(&resp)})
	ah.InKernel = err == nil
	copy(v[avMAC:], resp.DMAC[:])
	return ah, err
}

// rateCode converts an enum ibv_rate. The device has codes for the enum's first nine
// rates, up to 120 Gb/s. A later one becomes the next higher of those, or no limit.
func rateCode(rate uint8) uint8 {
	const first, last, offset = 2, 10, 5
	const to20, to30, to60, to120 = 6, 4, 8, 10
	if rate > last { // 14, 25, 28, 50, 56, 100 and 112 Gb/s
		rate = map[uint8]uint8{11: to20, 15: to30, 19: to30, 20: to60, 12: to60, 16: to120, 13: to120}[rate]
	}
	if rate < first {
		return 0
	}
	return rate + offset
}

// sourcePort folds a flow label into a UDP port as the kernel does. Without a
// label the port is random, so that switches spread the flows over their paths.
func sourcePort(flowLabel uint32) uint16 {
	const lowest = 0xc000
	if flowLabel == 0 {
		flowLabel = rand.Uint32N(1 << 14)
	}
	return lowest | uint16(flowLabel^flowLabel>>14)
}
