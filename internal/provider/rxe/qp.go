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

// opcodes holds enum ib_uverbs_wr_opcode by operation.
var opcodes = [...]uint32{
	provider.OpWrite: 0, provider.OpWriteImm: 1, provider.OpSend: 2, provider.OpSendImm: 3, provider.OpRead: 4,
	provider.OpCompareSwap: 5, provider.OpFetchAdd: 6, provider.OpLocalInvalidate: 7, provider.OpBindMW: 8,
	provider.OpSendInvalidate: 9,
}

const (
	sendInline = 1 << 3 // IB_SEND_INLINE
	typeUD     = 4      // IB_QPT_UD
)

type qp struct {
	recvQueue
	send         ring
	conn         *abi.Conn
	doorbell     *abi.Trigger
	sends, recvs *cq
	number       uint32
	datagram     bool
}

func (c *context) NewQP(init provider.QPInit) (provider.QP, abi.QPInfo, error) {
	var resp createQPResp
	info, err := c.conn.CreateQP(init.QPInit, abi.DriverData{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, info, err
	}
	q := &qp{
		conn: c.conn, sends: init.Sends.(*cq), recvs: init.Recvs.(*cq), number: info.QPN, datagram: init.Type == typeUD,
	}
	err = q.send.open(c.conn, resp.Send)
	if err == nil && !init.HasSRQ {
		err = q.recv.open(c.conn, resp.Recv)
	}
	if err != nil {
		q.send.close()
		return nil, info, c.abandon(abi.ObjectQP, info.Handle, err)
	}
	q.doorbell = c.conn.Doorbell(info.Handle)
	// Kernels differ in whether they report the rounded depths; the rings tell.
	info.Cap.SendWR, info.Cap.RecvWR = q.send.mask, q.recv.mask
	return q, info, nil
}

func (q *qp) PostSend(requests []provider.Send) error {
	if !q.send.fits(len(requests)) {
		return provider.ErrFull
	}
	var work uint64
	for i := range requests {
		wqe := (*sendWQE)(q.send.stage())
		q.encode(wqe, &requests[i])
		work += requestWork + uint64(wqe.DMA.Length)
	}
	q.send.publish()
	return q.doorbell.Fire(work <= briefWork)
}

func (q *qp) encode(wqe *sendWQE, s *provider.Send) {
	*wqe = sendWQE{} // the kernel left its own state here
	wqe.ID, wqe.Opcode, wqe.Flags = s.ID, opcodes[s.Op], uint32(s.Flags)

	union := unsafe.Pointer(&wqe.Union)
	switch s.Op {
	case provider.OpWrite, provider.OpWriteImm, provider.OpRead:
		*(*rdmaWR)(union) = rdmaWR{s.RemoteAddr, s.RKey}
		wqe.IOVA = s.RemoteAddr
	case provider.OpCompareSwap:
		*(*atomicWR)(union) = atomicWR{s.RemoteAddr, s.Compare, s.Operand, s.RKey}
		wqe.IOVA = s.RemoteAddr
	case provider.OpFetchAdd:
		*(*atomicWR)(union) = atomicWR{s.RemoteAddr, s.Operand, 0, s.RKey}
		wqe.IOVA = s.RemoteAddr
	case provider.OpBindMW:
		b, wr := s.Bind, (*bindWR)(union)
		*wr = bindWR{Length: uint64(b.Length), OldKey: b.Key, NewKey: b.NewKey, Access: b.Access}
		if b.MR != nil {
			wr.Addr, wr.LKey = b.MR.Addr+uint64(b.Offset), b.MR.LKey
		}
	default:
		if q.datagram {
			*(*udWR)(union) = udWR{QPN: s.QPN, QKey: s.QKey, AHNumber: binary.NativeEndian.Uint32(s.AH.Vector[:])}
		}
	}
	switch s.Op {
	case provider.OpSendImm, provider.OpWriteImm:
		binary.BigEndian.PutUint32(wqe.Ex[:], s.Imm)
	case provider.OpSendInvalidate, provider.OpLocalInvalidate:
		binary.NativeEndian.PutUint32(wqe.Ex[:], s.RKey)
	}

	if n := len(s.Inline); n > 0 {
		wqe.Flags |= sendInline
		wqe.DMA.Length, wqe.DMA.Residue = uint32(n), uint32(n)
		copy(unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(wqe), unsafe.Sizeof(*wqe))), n), s.Inline)
	} else {
		putSGEs(&wqe.DMA, s.SGEs)
	}
}

func (q *qp) Modify(change *abi.QPChange) error {
	if change.Mask&abi.MaskState != 0 && change.State == abi.StateReset {
		// Twice, because Linux 6.12's rxe notes where its next send stands before
		// it drops the queued ones, and would later run their emptied slots.
		if err := q.conn.ModifyQP(change, false); err != nil {
			return err
		}
		return q.conn.ModifyQP(change, false)
	}
	// On the way up to RTS only a path can make the kernel wait. A Q_Key may be
	// refused with EPERM, which would pass for a refusal of write().
	brief := change.Mask&(abi.MaskState|abi.MaskQKey|abi.MaskPath) == abi.MaskState && change.State <= abi.StateRTS
	return q.conn.ModifyQP(change, brief)
}

// Attach has nothing to do: the kernel writes whole completions.
func (*qp) Attach() {}

// Reset reads the indices again: the kernel empties the rings without zeroing them.
func (q *qp) Reset() {
	q.Detach()
	q.send.resync()
	q.recv.resync()
}

func (q *qp) Detach() {
	q.sends.forget(q.number)
	if q.recvs != q.sends {
		q.recvs.forget(q.number)
	}
}

func (q *qp) Release() {
	q.send.close()
	q.recv.close()
	q.doorbell.Release()
}
