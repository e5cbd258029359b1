package main

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/uverbs"
)

// verifySends verifies the sends of a --bw run, and echoes none.
func (s *session) verifySends(ctx context.Context) error {
	ring, err := newSlots(s.register, s.plan.ringSlots(), s.plan.size)
	if err != nil {
		return err
	}
	defer ring.region.Close()
	expected := newPattern(s.plan.size)
	cfg := rc.Config{UserReceives: true, RecvDepth: len(ring.buffers), MaxMessage: maxStatusSize}
	return s.withEndpoint(ctx, cfg, acceptData{}, func(ep *rc.Endpoint) error {
		if err := ring.postAll(ep); err != nil {
			return err
		}
		return s.watch(ctx, func(ctx context.Context) error {
			err := sendStatus(ctx, ep, 0, nil)
			for i := 0; err == nil; {
				buf, m, recvErr := ep.NextRecv(ctx)
				if recvErr != nil {
					return unlessClosed(recvErr)
				}
				if m.Len == 0 {
					err = sendStatus(ctx, ep, i, nil)
				} else if fault := expected.check(i, buf.Bytes()[:m.Len]); fault != nil {
					return sendStatus(ctx, ep, i, fault)
				} else {
					i++
					s.done.Store(int64(i))
					err = ep.PostRecv(buf)
				}
			}
			return unlessClosed(err)
		})
	})
}

// sendStatus returns the fault, if there is one, once the client has it.
func sendStatus(ctx context.Context, ep *rc.Endpoint, good int, fault error) error {
	var buf [maxStatusSize]byte
	err := ep.Send(ctx, appendStatus(buf[:0], good, fault))
	if fault != nil {
		_ = ep.Flush(ctx)
		return fault
	}
	return err
}

// shareMemory serves one-sided operations. It cannot see their progress, so it
// has no timeout, and it sleeps rather than take a CPU from the device.
func (s *session) shareMemory(ctx context.Context) error {
	var memory []byte
	var access rc.Access
	switch s.plan.op {
	case opWrite:
		memory, access = make([]byte, s.plan.ringSlots()*s.plan.size), rc.RemoteWrite
	case opRead:
		memory, access = newPattern(s.plan.size).table, rc.RemoteRead
	default:
		memory, access = binary.NativeEndian.AppendUint64(make([]byte, 0, atomicSize), counterStart), rc.RemoteAtomic
	}
	grant, err := rc.Share(s.adapter.PD(), memory, access)
	if err != nil {
		return s.refusePinning(memory, err)
	}
	defer func() { _ = grant.Revoke() }()
	s.plan.wait = uverbs.WaitSleep
	return s.withEndpoint(ctx, rc.Config{MaxMessage: maxStatusSize}, acceptData{memory: grant.Remote()}, func(ep *rc.Endpoint) error {
		if s.plan.op == opWrite {
			return s.verifyWrites(ctx, ep, memory)
		}
		return awaitClose(ctx, ep)
	})
}

// verifyWrites answers each of the client's reports. The client writes to a slot
// again only after the status on it.
func (s *session) verifyWrites(ctx context.Context, ep *rc.Endpoint, ring []byte) error {
	size, count := s.plan.size, s.plan.ringSlots()
	expected := newPattern(size)
	var report [countSize]byte
	for good := 0; ; {
		n, err := ep.Recv(ctx, report[:])
		if err != nil {
			return unlessClosed(err)
		}
		written := int(binary.BigEndian.Uint64(report[:]))
		if n != countSize || written < good || written > good+count {
			return sendStatus(ctx, ep, good, fmt.Errorf("a report of %d writes after %d, with room for %d", written, good, count))
		}
		for ; good < written; good++ {
			if fault := expected.check(good, ring[good%count*size:][:size]); fault != nil {
				return sendStatus(ctx, ep, good, fault)
			}
		}
		s.done.Store(int64(good))
		if err := sendStatus(ctx, ep, good, nil); err != nil {
			return err
		}
	}
}
