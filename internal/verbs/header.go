package verbs

import (
	"encoding/binary"
	"net/netip"
)

// Header is what the 40 bytes before a datagram tell.
type Header struct {
	Source, Destination [16]byte
	FlowLabel           uint32
	TrafficClass        uint8
	// OverUDP says that it came by RoCE v2, and not with a GRH.
	OverUDP bool
}

// ParseHeader reads the bytes before a datagram. They are an IPv6 header or
// InfiniBand's GRH, which look alike, or else 20 undefined bytes and an IPv4
// header. Undefined bytes can look like IPv6, so then the IPv4 header's checksum decides.
func ParseHeader(area *[40]byte) (h Header, ok bool) {
	const protocolUDP = 17
	v4 := area[20:]
	maybe6 := area[0]>>4 == 6
	maybe4 := v4[0] == 0x45 && v4[9] == protocolUDP
	switch {
	case maybe4 && (!maybe6 || checksumHolds(v4)):
		return Header{
			Source: netip.AddrFrom4([4]byte(v4[12:16])).As16(), Destination: netip.AddrFrom4([4]byte(v4[16:20])).As16(),
			TrafficClass: v4[1], OverUDP: true,
		}, true
	case maybe6:
		first := binary.BigEndian.Uint32(area[:])
		return Header{
			Source: [16]byte(area[8:24]), Destination: [16]byte(area[24:40]),
			FlowLabel: first & (1<<20 - 1), TrafficClass: uint8(first >> 20), OverUDP: area[6] == protocolUDP,
		}, true
	}
	return h, false
}

func checksumHolds(header []byte) bool {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	return sum%0xffff == 0
}
