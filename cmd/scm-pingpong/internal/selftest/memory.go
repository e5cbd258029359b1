package selftest

import (
	"bytes"
	"fmt"

	"github.com/purerdma/purerdma/uverbs"
)

// gap separates buffers. It is odd, so that their alignment varies.
const gap = 5

// memory is an MR that holds only zeros, apart from the payloads in flight. No
// payload has a zero byte, so one that is missing or misplaced shows.
type memory struct {
	mr     *uverbs.MR
	cursor int
}

// allocate returns size bytes in up to that many pieces. The cursor wraps at the MR's end,
// and no step has enough in flight for its buffers to overlap.
func (m *memory) allocate(size, pieces int) (sges []uverbs.SGE) {
	if m.cursor+size+pieces*gap > memorySize {
		m.cursor = 0
	}
	for ; size > 0; pieces-- {
		length := (size + pieces - 1) / pieces
		sges = append(sges, uverbs.SGE{Addr: m.mr.Addr() + uint64(m.cursor), Length: uint32(length), LKey: m.mr.LKey()})
		m.cursor += length + gap
		size -= length
	}
	return sges
}

func (m *memory) bytes(sge uverbs.SGE) []byte {
	return m.mr.Bytes()[sge.Addr-m.mr.Addr():][:sge.Length]
}

func (m *memory) store(sges []uverbs.SGE, data []byte) {
	for _, sge := range sges {
		data = data[copy(m.bytes(sge), data):]
	}
}

// remove returns the contents of the buffers, and zeroes them.
func (m *memory) remove(sges []uverbs.SGE) (data []byte) {
	for _, sge := range sges {
		data = append(data, m.bytes(sge)...)
		clear(m.bytes(sge))
	}
	return data
}

func (m *memory) checkZero() error {
	if err := compare(m.mr.Bytes(), make([]byte, memorySize)); err != nil {
		return fmt.Errorf("memory outside the buffers has changed: %w", err)
	}
	return nil
}

// newPayload returns bytes that differ with the seed and the position, and are never zero.
func newPayload(seed uint32, size int) []byte {
	data := make([]byte, size)
	for i := range data {
		seed = seed*1664525 + 1013904223
		data[i] = max(1, byte(seed>>24^seed>>8))
	}
	return data
}

// compare takes slices of one length.
func compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	return fmt.Errorf("byte %d is %#02x, not %#02x", at, got[at], want[at])
}
