package verbs

import (
	"encoding/binary"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// setIPv4Checksum completes a header of 20 bytes.
func setIPv4Checksum(header []byte) {
	header[10], header[11] = 0, 0
	var sum uint32
	for i := 0; i < 20; i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum))
}

func drawArea(t *rapid.T) *[40]byte {
	return (*[40]byte)(rapid.SliceOfN(rapid.Byte(), 40, 40).Draw(t, "area"))
}

func TestAnIPv4SenderIsFoundBehindAnyGarbage(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		area := drawArea(t)
		if rapid.Bool().Draw(t, "looks like IPv6") {
			area[0] = 0x60 | area[0]&0x0f
		}
		area[20], area[29] = 0x45, 17
		setIPv4Checksum(area[20:])
		got, ok := ParseHeader(area)
		require.True(t, ok)
		gid := func(at int) [16]byte { return netip.AddrFrom4([4]byte(area[at:])).As16() }
		require.Equal(t, Header{gid(32), gid(36), 0, area[21], true}, got)
	})
}

func TestAnIPv6SenderIsFoundEvenIfItsAddressesLookLikeIPv4(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		area := drawArea(t)
		area[0] = 0x60 | area[0]&0x0f
		if rapid.Bool().Draw(t, "looks like IPv4") {
			area[20], area[29] = 0x45, 17
		}
		setIPv4Checksum(area[20:])
		area[31] ^= 1
		got, ok := ParseHeader(area)
		require.True(t, ok)
		class := uint8(binary.BigEndian.Uint16(area[:]) >> 4)
		require.Equal(t, Header{[16]byte(area[8:]), [16]byte(area[24:]), binary.BigEndian.Uint32(area[:]) & 0xfffff, class, area[6] == 17}, got)
	})
}
