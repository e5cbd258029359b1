package rxe

import (
	"encoding/binary"
	"unsafe"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// Linux 6.1 carries a transfer out inside the doorbell, so only a small one
// may keep the Go scheduler waiting. Work is counted in bytes, and a request
// costs about as much as requestWork of them. A brief doorbell takes about as long
// as a write of 64 KiB.
const (
	requestWork = 1 << 10
	briefWork   = 72 << 10
)

type qp struct {
	recvQueue
	send     ring
	doorbell *abi.Trigger
	work     uint64 // staged since the last doorbell
}

func (c context) CreateQP(init abi.QPInit) (provider.QP, abi.QPInfo, error) {
	var resp createQPResp
	info, err := c.conn.CreateQP(init, abi.DriverData{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, info, err
	}
	q := new(qp)
	if err = q.send.open(c.conn, resp.Send); err == nil && !init.HasSRQ {
		err = q.recv.open(c.conn, resp.Recv)
	}
	if err != nil {
		q.Release()
		return nil, info, c.abandon(abi.ObjectQP, info.Handle, err)
	}
	q.doorbell = c.conn.Doorbell(info.Handle)
	// Kernels differ in whether they report the rounded depths; the rings tell.
	info.Cap.SendWR, info.Cap.RecvWR = q.send.mask, q.recv.mask
	return q, info, nil
}

func (q *qp) SendRoom(want int) int { return q.send.room(want) }

func (q *qp) StageSend(s *provider.Send) []byte {
	wqe := (*sendWQE)(q.send.stage())
	*wqe = sendWQE{} // the kernel left its own state here
	wqe.ID, wqe.Opcode, wqe.Flags = s.ID, uint32(s.Opcode), uint32(s.Flags)
	wqe.DMA.Length, wqe.DMA.Residue = s.Length, s.Length
	q.work += requestWork + uint64(s.Length)

	union := unsafe.Pointer(&wqe.Union)
	switch s.Opcode {
	case provider.OpWrite, provider.OpWriteImm, provider.OpRead:
		*(*rdmaWR)(union) = rdmaWR{s.RemoteAddr, s.RKey}
		wqe.IOVA = s.RemoteAddr
	case provider.OpCompareSwap, provider.OpFetchAdd:
		*(*atomicWR)(union) = atomicWR{s.RemoteAddr, s.CompareAdd, s.Swap, s.RKey}
		wqe.IOVA = s.RemoteAddr
	case provider.OpBindMW:
		*(*bindWR)(union) = bindWR(s.Bind)
	default:
		if s.AH != nil {
			*(*udWR)(union) = udWR{QPN: s.QPN, QKey: s.QKey, AHNumber: s.AH.(*ah).number}
		}
	}
	switch s.Opcode {
	case provider.OpSendImm, provider.OpWriteImm:
		binary.BigEndian.PutUint32(wqe.Ex[:], s.Imm)
	case provider.OpSendInvalidate, provider.OpLocalInvalidate:
		binary.NativeEndian.PutUint32(wqe.Ex[:], s.InvalidateKey)
	}

	if s.Flags&provider.SendInline != 0 {
		return unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(wqe), unsafe.Sizeof(*wqe))), s.Length)
	}
	putSGEs(&wqe.DMA, s.SGEs)
	return nil
}

func (q *qp) PublishSends() error {
	q.send.publish()
	brief := q.work <= briefWork
	q.work = 0
	return q.doorbell.Fire(brief)
}

// Reset reads the indices again: the kernel empties the rings without zeroing them.
func (q *qp) Reset() {
	q.send.resync()
	q.recv.resync()
}

func (q *qp) Release() {
	q.send.close()
	q.recv.close()
	q.doorbell.Release()
}
