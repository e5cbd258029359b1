package mlx5

import (
	"errors"
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

const (
	// consumerMask keeps the bits of the consumer index that the device has.
	consumerMask = 1<<24 - 1
	// maxCQEs leaves the index a bit that tells one lap from the next.
	maxCQEs = 1 << 23

	armSolicited     = 1 << 24
	armSequenceShift = 28

	// resizeTimeout bounds the wait for the old ring's last entry, which the
	// device should have written before the command returns.
	resizeTimeout = time.Second
)

var errResizeUnmarked = errors.New("the device did not mark the end of the old ring, so completions may be lost")

type cq struct {
	ring     cqRing
	consumer uint32
	// record holds the consumer index and the last arming.
	record *[2]uint32
	qps    map[uint32]*qp
	recent *qp // the QP of the last completion, or nil
	number uint32

	ctx    *context
	handle abi.Handle
	memory queueMemory
}

// cqRing is a power of two of CQEs. An index into it runs freely, and an entry is
// filled when its owner bit equals the parity of the index's lap.
type cqRing struct {
	entries unsafe.Pointer
	mask    uint32
	shift   uint8
}

// newCQRing marks every entry invalid, since zeros would pass for the first lap's.
func newCQRing(memory piece, entries uint64) cqRing {
	r := cqRing{memory.pointer(), uint32(entries - 1), uint8(bits.TrailingZeros64(entries))}
	for i := range uint32(entries) {
		r.at(i).Last = kindInvalid << kindShift
	}
	return r
}

func (r *cqRing) at(index uint32) *cqe {
	return (*cqe)(unsafe.Add(r.entries, uintptr(index&r.mask)*cqeSize))
}

func (r *cqRing) isFilled(index, last uint32) bool {
	return (last>>ownerShift^index>>(r.shift&31))&1 == 0 && last>>kindShift != kindInvalid
}

// filled counts the filled entries from index on, up to most. The count ends within
// a lap, since the device does not pass the published consumer index.
// Their other fields may be read only after acquire.
func (r *cqRing) filled(index uint32, most int) int {
	n := 0
	for n < most && r.isFilled(index, atomic.LoadUint32(&r.at(index).Last)) {
		n++
		index++
	}
	return n
}

// put copies e to index, with that index's owner bit.
func (r *cqRing) put(index uint32, e *cqe) {
	moved := *e
	moved.Last = moved.Last&^(1<<ownerShift) | index>>r.shift&1<<ownerShift
	*r.at(index) = moved
}

// cqEntries returns the ring's size for a CQ of the given size. One entry is kept
// for the mark of a resize.
func cqEntries(size uint32) (uint64, error) {
	if size >= maxCQEs {
		return 0, invalid("%d completions, and a CQ takes %d", size, maxCQEs-1)
	}
	return powerOfTwo(uint64(max(size, 1)) + 1), nil
}

// layOutCQ returns a CQ that the kernel does not know yet.
func (c *context) layOutCQ(size uint32) (*cq, error) {
	entries, err := cqEntries(size)
	if err != nil {
		return nil, err
	}
	memory, err := c.newQueueMemory(entries * cqeSize)
	if err != nil {
		return nil, err
	}
	return &cq{ring: newCQRing(memory.ring, entries), record: memory.counters(), qps: map[uint32]*qp{}, ctx: c, memory: memory}, nil
}

func (c *context) NewCQ(init abi.CQInit) (provider.CQ, abi.CQInfo, error) {
	q, err := c.layOutCQ(init.Size)
	if err != nil {
		return nil, abi.CQInfo{}, err
	}
	memory := q.memory
	req, resp := cqReq{BufAddr: memory.ring.address(), DBAddr: memory.record.address(), CQESize: cqeSize}, cqResp{}
	if !c.uars.static {
		req.Flags, req.UARPageIndex = cqFlagUARPage, uint16(c.uars.plain.uar)
	}
	init.Size = q.ring.mask
	info, err := c.conn.CreateCQ(init, abi.DriverData{In: abi.Bytes(&req), Out: abi.Bytes(&resp)})
	if err != nil {
		c.free(memory)
		return nil, abi.CQInfo{}, explainPin(err, memory.ring)
	}
	q.handle, q.number, info.Size = info.Handle, resp.CQN, init.Size
	return q, info, nil
}

// publishConsumer lets the device write again to the entries before the consumer.
func (c *cq) publishConsumer() { consume(&c.record[0], be32(c.consumer&consumerMask)) }

func (c *cq) Watch() (word *uint32, idle uint32) {
	word = &c.ring.at(c.consumer).Last
	idle = atomic.LoadUint32(word)
	if c.ring.isFilled(c.consumer, idle) {
		return nil, 0
	}
	return word, idle
}

// Arm's sequence number tells the device that the last event was seen. The device
// ignores an arming with the number of an event that it has already raised.
func (c *cq) Arm(solicitedOnly bool, events uint32) error {
	command := events&3<<armSequenceShift | c.consumer&consumerMask
	if solicitedOnly {
		command |= armSolicited
	}
	ringDoorbell(&c.record[1], be32(command), c.ctx.uars.arm, be64(uint64(command)<<32|uint64(c.number)))
	return nil
}

func (c *cq) detach(q *qp) {
	c.purge(q)
	delete(c.qps, q.number)
	c.recent = nil
}

// purge drops the entries of a QP that makes no more. The others move up to close
// the gaps, since the device may be writing after the last of them.
func (c *cq) purge(q *qp) {
	filled := c.ring.filled(c.consumer, maxCQEs)
	acquire()
	var dropped uint32
	for i := uint32(filled); i > 0; i-- {
		index := c.consumer + i - 1
		switch e := c.ring.at(index); {
		case e.qpn() == q.number:
			if q.shared != nil && e.isRecv() {
				q.shared.complete(e.counter())
			}
			dropped++
		case dropped > 0:
			c.ring.put(index+dropped, e)
		}
	}
	c.consumer += dropped
	c.publishConsumer()
}

func (c *cq) Resize(size uint32) (uint32, error) {
	entries, err := cqEntries(size)
	if err != nil {
		return 0, err
	}
	if queued := c.ring.filled(c.consumer, maxCQEs); queued > int(size) {
		return 0, invalid("%d completions are queued, more than the new size of %d", queued, size)
	}
	if entries == uint64(c.ring.mask)+1 {
		return c.ring.mask, nil
	}
	memory, err := c.ctx.memory.getRing(entries * cqeSize)
	if err != nil {
		return 0, err
	}
	ring := newCQRing(memory, entries)
	req := resizeReq{BufAddr: memory.address(), CQESize: cqeSize}
	_, err = c.ctx.conn.ResizeCQ(c.handle, ring.mask, abi.DriverData{In: abi.Bytes(&req)})
	if err != nil {
		c.ctx.memory.put(memory)
		return 0, explainPin(err, memory)
	}
	marked := c.moveTo(ring)
	old := c.memory.ring
	c.memory.ring = memory
	if !marked { // the device may still write to the old ring, so it is not reused
		return 0, errResizeUnmarked
	}
	c.ctx.memory.put(old)
	return ring.mask, nil
}

// moveTo changes to the ring that the device now fills. The device has ended the
// old one with a mark, which takes an index, so the queued entries move up by one
// to lie just before the first new one. It reports whether the mark was found.
func (c *cq) moveTo(ring cqRing) (marked bool) {
	deadline := time.Now().Add(resizeTimeout)
	for index := c.consumer; !marked && index-c.consumer <= c.ring.mask; {
		if c.ring.filled(index, 1) == 0 {
			if time.Now().After(deadline) {
				break
			}
			time.Sleep(time.Millisecond)
			continue
		}
		acquire()
		e := c.ring.at(index)
		index++
		marked = e.kind() == kindResized
		if !marked {
			ring.put(index, e)
		}
	}
	c.ring = ring
	c.consumer++
	c.publishConsumer()
	return marked
}

func (c *cq) Release() {
	c.ctx.free(c.memory)
	c.memory = queueMemory{}
}
