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
	lock    *sync.Mutex // guards the fields down to counter
	ring    unsafe.Pointer
	record  *uint32
	stride  uintptr
	entries []srqEntry
	// The entries from head up to tail, which number free, can be posted.
	head, tail uint16
	free       int
	counter    uint16

	ctx    *context
	handle abi.Handle
	memory queueMemory
}

type srqEntry struct {
	id     uint64
	next   uint16
	posted bool
}

func (c *context) NewSRQ(init abi.SRQInit, lock *sync.Mutex) (provider.SRQ, abi.SRQInfo, error) {
	// The kernel derives the ring's size from the request, and rounds alike.
	count := powerOfTwo(uint64(init.MaxWR) + 1)
	stride := powerOfTwo((1 + uint64(max(init.MaxSGE, 1))) * segmentSize)
	if count > c.limits.srqs || stride > c.limits.recvWQE {
		return nil, abi.SRQInfo{}, invalid("%d receives of %d SGEs, and the device takes %d of %d",
			init.MaxWR, init.MaxSGE, c.limits.srqs-1, c.limits.recvWQE/segmentSize-1)
	}
	memory, err := c.newQueueMemory(count * stride)
	if err != nil {
		return nil, abi.SRQInfo{}, err
	}
	s := &srq{
		lock: lock, ring: memory.ring.pointer(), record: &memory.counters()[0], stride: uintptr(stride),
		entries: make([]srqEntry, count), ctx: c, memory: memory,
	}
	for index := uint64(1); index < count; index++ {
		s.link(uint16(index))
	}
	init.MaxWR, init.MaxSGE = uint32(count-1), uint32(stride/segmentSize-1)
	req, resp := srqReq{BufAddr: memory.ring.address(), DBAddr: memory.record.address()}, srqResp{}
	info, err := c.conn.CreateSRQ(init, abi.DriverData{In: abi.Bytes(&req), Out: abi.Bytes(&resp)})
	if err != nil {
		c.free(memory)
		return nil, abi.SRQInfo{}, explainPin(err, memory.ring)
	}
	s.handle, info.MaxWR, info.MaxSGE = info.Handle, init.MaxWR, init.MaxSGE
	return s, info, nil
}

// link appends an entry to the list.
func (s *srq) link(index uint16) {
	*(*uint16)(unsafe.Add(s.ring, uintptr(s.tail)*s.stride+linkOffset)) = bits.ReverseBytes16(index)
	s.entries[s.tail].next, s.tail = index, index
	s.free++
}

func (s *srq) PostRecv(requests []provider.Recv) error {
	if len(requests) > s.free {
		return provider.ErrFull
	}
	for i := range requests {
		entry := &s.entries[s.head]
		putBuffers(unsafe.Add(s.ring, uintptr(s.head)*s.stride+segmentSize), s.stride-segmentSize, requests[i].SGEs)
		entry.id, entry.posted, s.head = requests[i].ID, true, entry.next
	}
	s.free -= len(requests)
	s.counter += uint16(len(requests))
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
		s.link(index)
	}
	s.lock.Unlock()
	return id, ok
}

func (s *srq) SetLimit(limit uint32) error {
	return s.ctx.conn.SetSRQLimit(s.handle, limit, abi.DriverData{})
}

func (s *srq) Release() {
	s.ctx.free(s.memory)
	s.entries, s.free, s.memory = nil, 0, queueMemory{}
}
