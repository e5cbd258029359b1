package ud

import (
	"encoding/binary"
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"github.com/purerdma/purerdma/uverbs"
)

// SetIPv4Checksum completes a header of 20 bytes.
func SetIPv4Checksum(header []byte) {
	header[10], header[11] = 0, 0
	var sum uint32
	for i := 0; i < ipv4HeaderSize; i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum))
}

func drawArea(t *rapid.T) *[uverbs.GRHSize]byte {
	return (*[uverbs.GRHSize]byte)(rapid.SliceOfN(rapid.Byte(), uverbs.GRHSize, uverbs.GRHSize).Draw(t, "area"))
}

func TestAnIPv4SenderIsFoundBehindAnyGarbage(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		area := drawArea(t)
		if rapid.Bool().Draw(t, "looks like IPv6") {
			area[0] = 0x60 | area[0]&0x0f
		}
		area[20], area[29] = 0x45, protocolUDP
		SetIPv4Checksum(area[20:])
		if gid, ok := sourceGID(area); !ok || gid.Addr() != netip.AddrFrom4([4]byte(area[32:])) {
			t.Fatalf("got %v, %v", gid, ok)
		}
	})
}

func TestAnIPv6SenderIsFoundEvenIfItsAddressesLookLikeIPv4(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		area := drawArea(t)
		area[0] = 0x60 | area[0]&0x0f
		if rapid.Bool().Draw(t, "looks like IPv4") {
			area[20], area[29] = 0x45, protocolUDP
		}
		SetIPv4Checksum(area[20:])
		area[31] ^= 1
		if gid, ok := sourceGID(area); !ok || gid != uverbs.GID(area[8:24]) {
			t.Fatalf("got %v, %v", gid, ok)
		}
	})
}
