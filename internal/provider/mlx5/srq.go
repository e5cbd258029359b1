package mlx5

import (
	"math/bits"
	"sync"
	"unsafe"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// linkOffset is where an SRQ entry's first segment names the next entry.
const linkOffset = 2

// srq is a shared receive queue. Its receives complete in any order, so the device
// follows a list of entries. The list's last entry is never posted: it is where
// the next completed one is linked.
type srq struct {
	lock    *sync.Mutex // guards the fields down to lastSpare
	ring    unsafe.Pointer
	record  *uint32
	stride  uintptr
	entries []srqEntry
	// The entries from head up to tail, which number free, can be posted.
	head, tail uint16
	free       int
	counter    uint16
	// The ring's second half starts as a list of spare entries; see repost. The
	// two are equal if the device has no room for that.
	firstSpare, lastSpare uint16

	ctx    *context
	handle abi.Handle
	memory queueMemory
}

type srqEntry struct {
	id     uint64
	next   uint16
	posted bool
}

// layOutSRQ returns an SRQ that the kernel does not know yet.
func (c *context) layOutSRQ(init abi.SRQInit, lock *sync.Mutex) (*srq, error) {
	// The kernel derives the ring's size from the request, and rounds alike.
	usable := powerOfTwo(uint64(max(init.MaxWR, 1)) + 1)
	stride := powerOfTwo((1 + uint64(max(init.MaxSGE, 1))) * segmentSize)
	if usable > c.limits.srqs || stride > c.limits.recvWQE {
		return nil, invalid("%d receives of %d SGEs, and the device takes %d of %d",
			init.MaxWR, init.MaxSGE, c.limits.srqs-1, c.limits.recvWQE/segmentSize-1)
	}
	count := min(2*usable, c.limits.srqs)
	memory, err := c.newQueueMemory(count * stride)
	if err != nil {
		return nil, err
	}
	s := &srq{
		lock: lock, ring: memory.ring.pointer(), record: &memory.counters()[0], stride: uintptr(stride),
		entries: make([]srqEntry, count), ctx: c, memory: memory,
	}
	for index := uint64(1); index < usable; index++ {
		s.recycle(uint16(index))
	}
	s.firstSpare, s.lastSpare = uint16(usable), uint16(usable)
	for index := usable + 1; index < count; index++ {
		s.link(&s.lastSpare, uint16(index))
	}
	return s, nil
}

func (c *context) NewSRQ(init abi.SRQInit, lock *sync.Mutex) (provider.SRQ, abi.SRQInfo, error) {
	s, err := c.layOutSRQ(init, lock)
	if err != nil {
		return nil, abi.SRQInfo{}, err
	}
	init.MaxWR, init.MaxSGE = uint32(len(s.entries)-1), uint32(s.stride/segmentSize-1)
	req, resp := srqReq{BufAddr: s.memory.ring.address(), DBAddr: s.memory.record.address()}, srqResp{}
	info, err := c.conn.CreateSRQ(init, abi.DriverData{In: abi.Bytes(&req), Out: abi.Bytes(&resp)})
	if err != nil {
		c.free(s.memory)
		return nil, abi.SRQInfo{}, explainPin(err, s.memory.ring)
	}
	s.handle, info.MaxWR, info.MaxSGE = info.Handle, uint32(s.free), init.MaxSGE
	return s, info, nil
}

// link appends an entry to the list that ends at *last.
func (s *srq) link(last *uint16, index uint16) {
	*(*uint16)(unsafe.Add(s.ring, uintptr(*last)*s.stride+linkOffset)) = bits.ReverseBytes16(index)
	s.entries[*last].next, *last = index, index
}

func (s *srq) recycle(index uint16) {
	s.link(&s.tail, index)
	s.free++
}

// buffers returns the address of the segments of an entry that follow its link.
func (s *srq) buffers(index uint16) unsafe.Pointer {
	return unsafe.Add(s.ring, uintptr(index)*s.stride+segmentSize)
}

// take marks the entry at head as posted.
func (s *srq) take(id uint64) {
	entry := &s.entries[s.head]
	entry.id, entry.posted, s.head = id, true, entry.next
	s.free--
	s.counter++
}

func (s *srq) PostRecv(requests []provider.Recv) error {
	if len(requests) > s.free {
		return provider.ErrFull
	}
	for i := range requests {
		putBuffers(s.buffers(s.head), s.stride-segmentSize, requests[i].SGEs)
		s.take(requests[i].ID)
	}
	publish(s.record, be32(uint32(s.counter)))
	return nil
}

// complete frees the entry that a CQE names and returns its id, if it was posted.
// It takes the SRQ's lock.
func (s *srq) complete(index uint16) (id uint64, ok bool) {
	s.lock.Lock()
	if int(index) < len(s.entries) && s.entries[index].posted {
		id, ok = s.entries[index].id, true
		s.entries[index].posted = false
		s.recycle(index)
	}
	s.lock.Unlock()
	return id, ok
}

// repost posts a receive again that the device gave back because its memory, which
// is registered on demand, had a page fault. The kernel reads the old entry to resolve
// the fault, so that goes to the end of the spare list, whose first entry replaces it.
// It takes the SRQ's lock.
func (s *srq) repost(index uint16) {
	s.lock.Lock()
	defer s.lock.Unlock()
	if int(index) >= len(s.entries) || !s.entries[index].posted {
		return
	}
	s.entries[index].posted = false
	spare := index
	if s.firstSpare != s.lastSpare {
		s.link(&s.lastSpare, index)
		spare, s.firstSpare = s.firstSpare, s.entries[s.firstSpare].next
	}
	s.recycle(spare)
	size := s.stride - segmentSize
	copy(unsafe.Slice((*byte)(s.buffers(s.head)), size), unsafe.Slice((*byte)(s.buffers(index)), size))
	s.take(s.entries[index].id)
	publish(s.record, be32(uint32(s.counter)))
}

func (s *srq) SetLimit(limit uint32) error {
	return s.ctx.conn.SetSRQLimit(s.handle, limit, abi.DriverData{})
}

func (s *srq) Release() {
	s.ctx.free(s.memory)
	s.entries, s.free, s.memory = nil, 0, queueMemory{}
}
