package rxe

import (
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// recvQueue is the receive ring of a QP or an SRQ. It needs no doorbell.
type recvQueue struct{ recv ring }

func (q *recvQueue) RecvRoom(want int) int { return q.recv.room(want) }
func (q *recvQueue) PublishRecvs()         { q.recv.publish() }

func (q *recvQueue) StageRecv(id uint64, sges []abi.SGE) {
	var length uint32
	for i := range sges {
		length += sges[i].Length
	}
	wqe := (*recvWQE)(q.recv.stage())
	*wqe = recvWQE{ID: id, NumSGE: uint32(len(sges)), DMA: dmaInfo{Length: length, Residue: length}}
	putSGEs(&wqe.DMA, sges)
}

type srq struct {
	recvQueue
	conn   *abi.Conn
	handle abi.Handle
}

func (c context) CreateSRQ(init abi.SRQInit) (provider.SRQ, abi.SRQInfo, error) {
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
