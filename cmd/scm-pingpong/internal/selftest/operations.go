package selftest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// everySize moves m with sizes from nothing to many packets, or to one datagram.
func everySize(m message) func(*pair) error {
	return func(p *pair) error {
		sizes := []int{1, 0, 31, 33, 65, p.mtu - 1, p.mtu}
		if p.ah == nil {
			sizes = append(sizes, p.mtu+1, 16*p.mtu+3)
		}
		for _, size := range sizes {
			sized := m
			sized.size = size
			if err := p.exchange(sized); err != nil {
				return err
			}
		}
		return nil
	}
}

// everyInlineSize sends every inline size twice, which wraps the send ring
// several times. The requests differ in length, so some lie across the ring's end.
func everyInlineSize(op uverbs.Op) func(*pair) error {
	return func(p *pair) error {
		var messages []message
		for size := min(p.local.qp.Caps().Inline, p.mtu); size > 0; size-- {
			messages = append(messages, message{op: op, size: size, inline: true})
		}
		// Requests with a doorbell each may reach the device by another way than a batch.
		if err := p.exchangeBatches(messages, 1); err != nil {
			return err
		}
		return p.exchangeBatches(messages, 7)
	}
}

func (p *pair) exchangeBatches(messages []message, size int) error {
	for batch := range slices.Chunk(messages, size) {
		if err := p.exchange(batch...); err != nil {
			return err
		}
	}
	return nil
}

// wrapCounters takes both work queues and the receive CQ past 65,536 entries. It stops
// as soon as the rate so far shows that this would take longer than wrapTime.
func wrapCounters(p *pair) error {
	const total = 1<<16 + 2*depth
	batch := slices.Repeat([]message{{op: uverbs.OpSend, size: 8}}, depth)
	for start := time.Now(); ; {
		if err := p.exchange(batch...); err != nil || p.sequence >= total {
			return err
		}
		elapsed := time.Since(start)
		if needed := elapsed / time.Duration(p.sequence) * total; elapsed > p.wrapTime/8 && needed > p.wrapTime {
			return lack(fmt.Sprintf("the device is too slow: %d requests would take %.0f s", total, needed.Seconds()))
		}
	}
}

// fence sends back what a read in the same batch has yet to fetch.
func fence(p *pair) error {
	read, send := p.prepare(message{op: uverbs.OpRead, size: 4 * p.mtu}), p.prepare(message{op: uverbs.OpSend, size: 4 * p.mtu})
	send.payload, send.request.SGEs, send.request.Flags = read.payload, read.local, uverbs.SendFenced
	if err := p.postReceive(send); err != nil {
		return err
	}
	if err := p.execute(p.local, read.request, send.request); err != nil {
		return err
	}
	return p.verify(read, send)
}

// The bytes of these differ, so that a wrong byte order shows. Their sum carries into the upper half.
const (
	atomicStart   = 0x01020304_f5f6f7f8
	atomicOperand = 0x10203040_50607080
)

func fetchAdd(p *pair) error {
	return p.atomic(uverbs.SendRequest{Op: uverbs.OpFetchAdd, Operand: atomicOperand}, atomicStart+atomicOperand)
}

func compareSwap(p *pair) error {
	return errors.Join(
		p.atomic(uverbs.SendRequest{Op: uverbs.OpCompareSwap, Compare: atomicStart, Operand: atomicOperand}, atomicOperand),
		p.atomic(uverbs.SendRequest{Op: uverbs.OpCompareSwap, Compare: atomicStart + 1, Operand: atomicOperand}, atomicStart))
}

// atomic applies r to a word that holds atomicStart.
func (p *pair) atomic(r uverbs.SendRequest, want uint64) error {
	p.local.cursor, p.remote.cursor = 0, 0 // the start of the memory is aligned
	old, word := p.local.allocate(8, 1), p.remote.allocate(8, 1)
	p.remote.store(word, binary.NativeEndian.AppendUint64(nil, atomicStart))
	r.SGEs, r.RemoteAddr, r.RKey = old, word[0].Addr, p.remote.mr.RKey()
	if err := p.execute(p.local, r); err != nil {
		return err
	}
	return errors.Join(same("the old value", binary.NativeEndian.Uint64(p.local.remove(old)), atomicStart),
		same("the new value", binary.NativeEndian.Uint64(p.remote.remove(word)), want))
}

// shareReceives has the two QPs take turns at the SRQ, until its ring has wrapped several times.
func shareReceives(p *pair) error {
	for p.sequence < uint32(3*p.srq.Depth()) {
		p.local, p.remote = p.remote, p.local
		if err := p.exchange(slices.Repeat([]message{{op: uverbs.OpSendImm, size: 100, split: true}}, 11)...); err != nil {
			return err
		}
	}
	return nil
}

// resize grows and shrinks a CQ that holds completions, the first of them across its ring's end.
// It holds no more than depth, since a receive may keep its slot until its completion is polled.
func resize(p *pair) error {
	const small, kept = 15, 10
	cq, messages := p.remote.recvCQ, slices.Repeat([]message{{op: uverbs.OpSend, size: 16}}, depth)
	if err := cq.Resize(small); err != nil {
		return err
	}
	if err := p.exchange(messages[:kept]...); err != nil {
		return err
	}
	var held []transfer
	// After the growth, the CQ gets more completions than it had room for.
	for _, round := range []struct{ send, size int }{{kept, cqSize}, {depth - kept, small}, {small - kept, 4 * cqSize}} {
		sent, err := p.send(messages[:round.send]...)
		if err != nil {
			return err
		}
		held = append(held, sent...)
		if err := p.verify(held[:len(held)-kept]...); err != nil {
			return err
		}
		held = held[len(held)-kept:]
		if err := cq.Resize(round.size); err != nil {
			return err
		}
	}
	return p.verify(held...)
}
