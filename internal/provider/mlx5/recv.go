package mlx5

import (
	"unsafe"

	"github.com/purerdma/purerdma/internal/provider"
)

// recvQueue is a QP's own ring of receives, which complete in order.
type recvQueue struct {
	ring       unsafe.Pointer
	record     *uint32
	stride     uintptr
	ids        []uint64 // one for each entry, a power of two
	head, tail uint32
}

// PostRecv rings no doorbell: the device reads the record when a message arrives.
func (q *qp) PostRecv(requests []provider.Recv) error {
	r := &q.recv
	head, ids := r.head, r.ids
	if len(requests) > len(ids)-int(head-r.tail) {
		return provider.ErrFull
	}
	for i := range requests {
		index := int(head) & (len(ids) - 1)
		ids[index] = requests[i].ID
		putBuffers(unsafe.Add(r.ring, uintptr(index)*r.stride), r.stride, requests[i].SGEs)
		head++
	}
	r.head = head
	publish(r.record, be32(head&0xffff))
	return nil
}

// complete returns the id of the oldest receive, if there is one.
func (r *recvQueue) complete() (id uint64, ok bool) {
	if r.tail == r.head {
		return 0, false
	}
	id = r.ids[int(r.tail)&(len(r.ids)-1)]
	r.tail++
	return id, true
}
