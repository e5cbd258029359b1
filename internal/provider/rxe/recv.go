package rxe

import (
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// recvQueue is the receive ring of a QP or an SRQ. It needs no doorbell.
type recvQueue struct{ recv ring }

func (q *recvQueue) PostRecv(requests []provider.Recv) error {
	if !q.recv.fits(len(requests)) {
		return provider.ErrFull
	}
	for i := range requests {
		wqe := (*recvWQE)(q.recv.stage())
		*wqe = recvWQE{ID: requests[i].ID, NumSGE: uint32(len(requests[i].SGEs))}
		putSGEs(&wqe.DMA, requests[i].SGEs)
	}
	q.recv.publish()
	return nil
}

type srq struct {
	recvQueue
	conn   *abi.Conn
	handle abi.Handle
}

func (c *context) NewSRQ(init abi.SRQInit, _ *sync.Mutex) (provider.SRQ, abi.SRQInfo, error) {
	var resp createSRQResp
	info, err := c.conn.CreateSRQ(init, abi.DriverData{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, info, err
	}
	q := &srq{conn: c.conn, handle: info.Handle}
	if err := q.recv.open(c.conn, resp.Ring); err != nil {
		return nil, info, c.abandon(abi.ObjectSRQ, info.Handle, err)
	}
	info.MaxWR = q.recv.mask
	return q, info, nil
}

func (q *srq) SetLimit(limit uint32) error {
	// rxe insists on an address for a new ring, and uses it only to resize.
	var noAddress uint64
	return q.conn.SetSRQLimit(q.handle, limit, abi.DriverData{In: abi.Bytes(&noAddress)})
}

func (q *srq) Release() { q.recv.close() }
