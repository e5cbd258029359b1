package queue

import (
	"cmp"
	"fmt"
	"os"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
)

const (
	// MaxSlab limits the buffers of one endpoint.
	MaxSlab = 64 << 30
	// A smaller slab is allocated unchecked, and left to its registration to refuse.
	checkedSlab = 1 << 20
)

// NewSlab allocates an endpoint's buffers, unless they could not be pinned: the Go runtime
// ends the process when it cannot allocate, and the kernel when it cannot pin. It needs no lock.
func NewSlab(size int64) ([]byte, error) {
	if size > MaxSlab {
		return nil, fmt.Errorf("buffers of %d bytes are too much to pin; the limit is %d: %w", size, int64(MaxSlab), os.ErrInvalid)
	}
	if size > checkedSlab {
		if shortage := cmp.Or(sys.MemlockShortage(size, 0), sys.MemoryShortage(size)); shortage != nil {
			return nil, fmt.Errorf("buffers of %d bytes are too much to pin: %w: %w", size, sys.ENOMEM, shortage)
		}
	}
	// Go aligns whole pages of 4 KiB, so that none is pinned for a few bytes.
	page := int64(os.Getpagesize())
	return make([]byte, (size+page-1)/page*page), nil
}

// Memory is a part of a registered slab.
type Memory struct {
	Bytes []byte
	Addr  uint64
	LKey  uint32
}

// Cut removes the first n bytes from m and returns them.
func (m *Memory) Cut(n int) Memory {
	first := Memory{m.Bytes[:n:n], m.Addr, m.LKey}
	m.Bytes, m.Addr = m.Bytes[n:], m.Addr+uint64(n)
	return first
}

// SGE names n bytes from offset on.
func (m *Memory) SGE(offset, n int) provider.SGE {
	return provider.SGE{Addr: m.Addr + uint64(offset), Length: uint32(n), LKey: m.LKey}
}

// At returns the bytes that one of m's SGEs names.
func (m *Memory) At(sge provider.SGE) []byte { return m.Bytes[sge.Addr-m.Addr:][:sge.Length] }
