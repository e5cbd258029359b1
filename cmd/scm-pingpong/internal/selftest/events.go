package selftest

import (
	"errors"
	"fmt"
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// settle is time for a waiter to fall asleep, or for a request to be tried again.
const settle = 5 * time.Millisecond

// wakeBy sends to a receiver that sleeps. It does so more than four times,
// since a ConnectX counts a CQ's events in two bits.
func wakeBy(mode uverbs.WaitMode, flags uverbs.SendFlags) func(*pair) error {
	return func(p *pair) error {
		for range 6 {
			t := p.prepare(message{op: uverbs.OpSend, size: 64})
			t.request.Flags = flags
			if err := p.postReceive(t); err != nil {
				return err
			}
			sent := make(chan error, 1)
			time.AfterFunc(settle, func() { sent <- p.execute(p.local, t.request) })
			var got [1]uverbs.Completion
			_, err := p.remote.recvCQ.Wait(p.ctx, mode, got[:])
			if err != nil {
				err = fmt.Errorf("the receiver was not woken: %w", err)
			}
			if err := errors.Join(<-sent, err); err != nil {
				return err
			}
			if err := p.checkArrival(t, got[0]); err != nil {
				return err
			}
		}
		return nil
	}
}

// srqLimit takes an SRQ from above its limit to empty.
func srqLimit(p *pair) error {
	const receives, limit = 32, 16
	transfers, requests := make([]transfer, receives), make([]uverbs.SendRequest, receives)
	for i := range transfers {
		transfers[i] = p.prepare(message{op: uverbs.OpSend, size: 16})
		requests[i] = transfers[i].request
		if err := p.postReceive(transfers[i]); err != nil {
			return err
		}
	}
	if err := p.srq.SetLimit(limit); err != nil {
		return err
	}
	if err := p.execute(p.local, requests...); err != nil {
		return err
	}
	for { // events of the port may come first
		event, err := p.pd.Device().NextEvent(p.ctx)
		if err != nil {
			return fmt.Errorf("no %v event: %w", uverbs.EventSRQLimit, err)
		}
		if event.Type == uverbs.EventSRQLimit {
			return errors.Join(same("the event's SRQ", event.SRQ, p.srq), p.verify(transfers...))
		}
	}
}
