package rxe

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

type cq struct {
	conn   *abi.Conn
	handle abi.Handle
	ring   ring
	lost   error // why a resize left the ring unmapped, and so always empty

	// Laid out at first use: many CQs are never armed.
	armAny, armSolicited *abi.Trigger
}

func (c *context) NewCQ(init abi.CQInit) (provider.CQ, abi.CQInfo, error) {
	var at mapInfo
	info, err := c.conn.CreateCQ(init, abi.DriverData{Out: abi.Bytes(&at)})
	if err != nil {
		return nil, info, err
	}
	q := &cq{conn: c.conn, handle: info.Handle}
	if err := q.ring.open(c.conn, at); err != nil {
		return nil, info, c.abandon(abi.ObjectCQ, info.Handle, err)
	}
	return q, info, nil
}

// noRing is the word to watch while a resize has lost the ring.
var noRing uint32

func (q *cq) Watch() (word *uint32, idle uint32) {
	if q.ring.header == nil {
		return &noRing, 0
	}
	word = &q.ring.header.Producer
	idle = atomic.LoadUint32(word)
	if idle&q.ring.mask != q.ring.consumed {
		return nil, 0
	}
	return word, idle
}

func (q *cq) at(index uint32) *abi.WC { return (*abi.WC)(q.ring.slot(index)) }

func (q *cq) Poll(dst []provider.Completion) int {
	r := &q.ring
	if r.header == nil {
		return 0
	}
	n, end := 0, r.producer()
	for ; n < len(dst) && r.consumed != end; n++ {
		decode(&dst[n], q.at(r.consumed))
		r.consumed = (r.consumed + 1) & r.mask
	}
	if n > 0 {
		atomic.StoreUint32(&r.header.Consumer, r.consumed)
	}
	return n
}

func decode(c *provider.Completion, wc *abi.WC) {
	*c = provider.Completion{
		ID: wc.ID, Status: provider.Status(wc.Status), QPN: wc.QPN, Op: provider.CompletionOp(wc.Opcode),
		Flags: provider.CompletionFlags(wc.Flags), Length: int(wc.ByteLen),
		SourceQPN: wc.SrcQPN, SourceLID: wc.SLID, ServiceLevel: wc.SL,
		PathBits: wc.DLIDPathBits, VendorError: wc.VendorErr, PKeyIndex: wc.PKeyIndex,
	}
	if c.Flags&provider.HasImm != 0 {
		c.Imm = binary.BigEndian.Uint32(wc.Ex[:])
	} else if c.Flags&provider.HasInvalidatedKey != 0 {
		c.InvalidatedKey = binary.NativeEndian.Uint32(wc.Ex[:])
	}
}

// forget drops a QP's completions. It closes the gaps towards the producer, because
// the kernel may be writing beyond it and only the consumer index is ours to move.
func (q *cq) forget(qpn uint32) {
	r := &q.ring
	if r.header == nil {
		return
	}
	to := r.producer()
	for from := to; from != r.consumed; {
		from = (from - 1) & r.mask
		if q.at(from).QPN != qpn {
			to = (to - 1) & r.mask
			*q.at(to) = *q.at(from)
		}
	}
	r.consumed = to
	atomic.StoreUint32(&r.header.Consumer, to)
}

func (q *cq) Arm(solicitedOnly bool, _ uint32) error {
	if q.lost != nil {
		return fmt.Errorf("the last resize failed to %w", q.lost)
	}
	trigger := &q.armAny
	if solicitedOnly {
		trigger = &q.armSolicited
	}
	if *trigger == nil {
		*trigger = q.conn.Arm(q.handle, solicitedOnly)
	}
	return (*trigger).Fire(true)
}

func (q *cq) Resize(size uint32) (uint32, error) {
	var at mapInfo
	size, err := q.conn.ResizeCQ(q.handle, size, abi.DriverData{Out: abi.Bytes(&at)})
	if err != nil {
		return 0, err
	}
	q.ring.close()
	q.lost = q.ring.open(q.conn, at)
	return size, q.lost
}

func (q *cq) Release() {
	q.ring.close()
	q.armAny.Release()
	q.armSolicited.Release()
}
