package sys

import (
	"encoding/binary"
	"strings"
)

// NetlinkAttrs is one message's attributes by type.
type NetlinkAttrs map[uint16][]byte

// Text reads a string attribute.
func (a NetlinkAttrs) Text(id uint16) string { return strings.TrimRight(string(a[id]), "\x00") }

// Number reads an integer attribute; a missing or short one gives zero.
func (a NetlinkAttrs) Number(id uint16) uint64 {
	switch b := a[id]; len(b) {
	case 4:
		return uint64(binary.NativeEndian.Uint32(b))
	case 8:
		return binary.NativeEndian.Uint64(b)
	}
	return 0
}
