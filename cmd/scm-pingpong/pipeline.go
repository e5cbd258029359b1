package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/purerdma/purerdma/rc"
)

// The server's counter starts here, so that a result of zero is never right.
const counterStart = 0x0123456789abcdef

// ringSlots is how many payloads the server has room for: twice what can be in
// flight at least, so that it verifies one half while the other fills.
func (p plan) ringSlots() int { return 2 * max(p.depth, min(1024, windowBytes/p.size)) }

// pipeline keeps up to depth operations in flight. With a depth of 1 that times
// them one by one.
type pipeline struct {
	*client
	ep      *rc.Endpoint
	memory  rc.Remote
	payload func(i int) rc.Buffer // for sends and writes
	results *slots                // for reads and atomics
	ring    int

	posted   int
	reported int // the server has been told of this many writes
	verified int // by the server
	buf      [maxStatusSize]byte
}

// batch is what one doorbell posted.
type batch struct {
	ops      []rc.Op
	first    int
	ticket   rc.Ticket
	postedAt time.Duration
}

func (c *client) runPipeline(ctx context.Context) error {
	// The queue has room for a report to the server beside the operations.
	cfg := rc.Config{SendDepth: c.plan.depth + 2, MaxMessage: maxStatusSize}
	return c.withEndpoint(ctx, cfg, func(ep *rc.Endpoint, w acceptData) (err error) {
		p := &pipeline{client: c, ep: ep, memory: w.memory, ring: c.plan.ringSlots()}
		if c.plan.op == opSend || c.plan.op == opWrite {
			p.payload, err = c.pattern.payloads(ep)
		} else {
			p.results, err = newSlots(ep.Register, c.plan.depth, c.plan.size)
		}
		if err == nil && c.plan.op == opSend {
			err = c.handshake(ctx, p.awaitStatus) // the first status means that the server's receives are posted
		}
		if err != nil {
			return err
		}
		return c.measure(ctx, func(ctx context.Context) error { return p.withServerFault(ctx, p.run(ctx)) })
	})
}

// run refills one half of the depth while the other is in flight.
func (p *pipeline) run(ctx context.Context) error {
	depth := p.plan.depth
	halves := [2]batch{{ops: make([]rc.Op, 0, depth-depth/2)}, {ops: make([]rc.Op, 0, depth/2)}}
	for more := true; more; {
		more = false
		for i := range halves {
			b := &halves[i]
			if err := p.complete(ctx, b); err != nil {
				return err
			}
			if err := p.post(ctx, b); err != nil {
				return err
			}
			more = more || len(b.ops) > 0
		}
	}
	return p.awaitFinalStatus(ctx)
}

func (p *pipeline) post(ctx context.Context, b *batch) (err error) {
	if !p.shouldRun(p.posted) || cap(b.ops) == 0 {
		return nil
	}
	b.ops, b.first, b.postedAt = b.ops[:min(cap(b.ops), p.plan.iters-p.posted)], p.posted, p.elapsed
	for i := range b.ops {
		b.ops[i] = p.operation(b.first + i)
	}
	p.posted += len(b.ops)
	writes := p.plan.op == opWrite
	for writes && p.posted > p.verified+p.ring {
		if err := p.awaitStatus(ctx); err != nil {
			return err
		}
	}
	b.ticket, err = p.ep.Post(ctx, b.ops...)
	if err == nil && writes && p.posted-p.reported >= p.ring/2 {
		err = p.report(ctx)
	}
	return err
}

func (p *pipeline) operation(i int) rc.Op {
	switch p.plan.op {
	case opWrite:
		return rc.WriteOp(p.payload(i), p.memory, i%p.ring*p.plan.size)
	case opRead:
		return rc.ReadOp(p.results.at(i), p.memory, p.pattern.offset(i))
	case opAtomic:
		return rc.FetchAddOp(p.results.at(i), p.memory, 0, 1)
	}
	return rc.SendOp(p.payload(i))
}

func (p *pipeline) complete(ctx context.Context, b *batch) error {
	if len(b.ops) == 0 {
		return nil
	}
	if err := p.ep.Wait(ctx, b.ticket); err != nil {
		return err
	}
	for i := b.first; p.results != nil && i < b.first+len(b.ops); i++ {
		if err := p.checkResult(i); err != nil {
			return err
		}
	}
	p.record(len(b.ops), b.postedAt)
	b.ops = b.ops[:0]
	return nil
}

func (p *pipeline) checkResult(i int) error {
	result := p.results.at(i).Bytes()
	if p.plan.op == opRead {
		return p.pattern.check(i, result)
	}
	if got, want := binary.NativeEndian.Uint64(result), counterStart+uint64(i); got != want {
		return fmt.Errorf("%w in iteration %d: the counter was %#x, not %#x", errCorrupt, i, got, want)
	}
	return nil
}

// report tells the server how many writes there have been. A message reaches it
// only after the writes before it.
func (p *pipeline) report(ctx context.Context) error {
	p.reported = p.posted
	return p.ep.Send(ctx, binary.BigEndian.AppendUint64(p.buf[:0], uint64(p.posted)))
}

func (p *pipeline) awaitStatus(ctx context.Context) error {
	n, err := p.ep.Recv(ctx, p.buf[:])
	if err == nil {
		p.verified, err = parseStatus(p.buf[:n])
	}
	return err
}

// awaitFinalStatus waits until the server has verified all that went to it.
func (p *pipeline) awaitFinalStatus(ctx context.Context) (err error) {
	switch p.plan.op {
	case opSend:
		err = p.ep.Send(ctx, nil) // no payload is empty, so this marks the end
		if err == nil {
			err = p.awaitStatus(ctx)
		}
	case opWrite:
		if p.reported < p.posted {
			err = p.report(ctx)
		}
		for err == nil && p.verified < p.posted {
			err = p.awaitStatus(ctx)
		}
	default:
		return nil
	}
	return cmp.Or(err, checkCount(p.verified, p.posted))
}

// withServerFault replaces a disconnect with the fault in the server's last status, if it has one.
func (p *pipeline) withServerFault(ctx context.Context, err error) error {
	if !errors.Is(err, rc.ErrPeerClosed) && !errors.Is(err, rc.ErrPeerLost) {
		return err
	}
	last := p.awaitStatus(ctx)
	for last == nil {
		last = p.awaitStatus(ctx)
	}
	if errors.Is(last, errServerFault) {
		return last
	}
	return err
}
