package mlx5

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"unsafe"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// slabSize is the size of the mappings that smaller pieces are cut from, so that
// many queues take few of the process's vm.max_map_count.
const slabSize = 1 << 20

// memory provides the rings and doorbell records of one context, which the kernel
// pins. It is safe for concurrent use.
type memory struct {
	mu    sync.Mutex
	slabs map[int][]*slab // by the size of their pieces
}

// slab is a mapping that is cut into pieces of one size.
type slab struct {
	mapping []byte
	cut     int   // the bytes that have ever been given out
	free    []int // the offsets of the pieces that came back
}

// piece is a ring or a record. The zero piece is none.
type piece struct {
	bytes  []byte
	slab   *slab
	offset int
}

func (p piece) pointer() unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(p.bytes)) }
func (p piece) address() uint64         { return abi.Address(p.bytes) }

// getRing returns zeroed whole pages that hold size bytes.
func (m *memory) getRing(size uint64) (piece, error) {
	return m.get(int(alignUp(max(size, 1), uint64(os.Getpagesize()))))
}

// get returns size zeroed bytes. The size is a multiple of the page size or a
// power of two, and the piece is aligned to the smaller of the two.
func (m *memory) get(size int) (piece, error) {
	p, err := m.take(size)
	clear(p.bytes)
	return p, err
}

func (m *memory) take(size int) (piece, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	i := slices.IndexFunc(m.slabs[size], func(s *slab) bool { return len(s.free) > 0 || s.cut < len(s.mapping) })
	if i < 0 {
		mapping, err := sys.MapForDevice(max(slabSize/size, 1) * size)
		if err != nil {
			return piece{}, fmt.Errorf("map %d bytes for a queue: %w", size, err)
		}
		if m.slabs == nil {
			m.slabs = map[int][]*slab{}
		}
		i = len(m.slabs[size])
		m.slabs[size] = append(m.slabs[size], &slab{mapping: mapping})
	}
	s := m.slabs[size][i]
	offset := s.cut
	if last := len(s.free) - 1; last >= 0 {
		offset, s.free = s.free[last], s.free[:last]
	} else {
		s.cut += size
	}
	return piece{s.mapping[offset : offset+size : offset+size], s, offset}, nil
}

// put takes back pieces that the device no longer uses. A slab is unmapped only
// when all its pieces are back, since the kernel finds a pinned page of records by
// its address.
func (m *memory) put(pieces ...piece) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range pieces {
		s, size := p.slab, len(p.bytes)
		if s == nil {
			continue
		}
		s.free = append(s.free, p.offset)
		if len(s.free)*size == s.cut {
			m.slabs[size] = slices.DeleteFunc(m.slabs[size], func(other *slab) bool { return other == s })
			sys.Unmap(s.mapping)
		}
	}
}

// release unmaps the pieces that never came back. The device may still use their
// pages, which its pins keep from any other use.
func (m *memory) release() {
	for _, slabs := range m.slabs {
		for _, s := range slabs {
			sys.Unmap(s.mapping)
		}
	}
	m.slabs = nil
}

// queueMemory is what the device shares with the provider for one queue.
type queueMemory struct{ ring, record piece }

// newQueueMemory gives the record cache lines of its own.
func (c *context) newQueueMemory(ringSize uint64) (queueMemory, error) {
	ring, err := c.memory.getRing(ringSize)
	if err != nil {
		return queueMemory{}, err
	}
	record, err := c.memory.get(c.recordSize)
	if err != nil {
		c.memory.put(ring)
		return queueMemory{}, err
	}
	return queueMemory{ring, record}, nil
}

// counters returns the two big-endian words of the doorbell record.
func (q queueMemory) counters() *[2]uint32 { return (*[2]uint32)(q.record.pointer()) }

// free takes back the memory of a queue that the kernel has destroyed. An abandoned
// queue may still be in the device's use, but its context makes no more queues.
func (c *context) free(q queueMemory) { c.memory.put(q.ring, q.record) }
