package ud

import (
	"encoding/binary"
	"net/netip"

	"github.com/purerdma/purerdma/uverbs"
)

const (
	ipv4HeaderSize = 20
	protocolUDP    = 17
)

// sourceGID reads the sender from the 40 bytes before a datagram. They are an
// IPv6 header or InfiniBand's GRH, which look alike, or else 20 undefined bytes
// and an IPv4 header. Undefined bytes can look like IPv6, so then the IPv4
// header's checksum decides.
func sourceGID(area *[uverbs.GRHSize]byte) (gid uverbs.GID, ok bool) {
	v4 := area[uverbs.GRHSize-ipv4HeaderSize:]
	maybe6 := area[0]>>4 == 6
	maybe4 := v4[0] == 0x45 && v4[9] == protocolUDP
	switch {
	case maybe4 && (!maybe6 || checksumHolds(v4)):
		return netip.AddrFrom4([4]byte(v4[12:16])).As16(), true
	case maybe6:
		return uverbs.GID(area[8:24]), true
	}
	return gid, false
}

func checksumHolds(header []byte) bool {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	return sum%0xffff == 0
}
