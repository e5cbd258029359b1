package cma

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/abi"
)

// uncounted is the state of a cm_id that is no connection: a listener, the
// watch, or a UD look-up whose peer has a record now.
const uncounted cr.State = 0

// id is a cm_id. Its events queue for next until it has a handler.
type id struct {
	channel *channel
	key     uint64
	state   cr.State // guarded by channel.mu

	// commanding is held across a command, so that none can reach another
	// cm_id that has been given this one's number.
	commanding sync.Mutex
	handle     abi.CMID
	destroyed  bool
	timer      *time.Timer

	// mu is held while the handler runs, and comes before commanding.
	mu      sync.Mutex
	handler func(*abi.CMEvent)
	queue   []*abi.CMEvent
	arrived chan struct{}
}

// do runs a command, unless the cm_id is destroyed.
func (c *id) do(command func(*abi.CM, abi.CMID) error) error {
	c.commanding.Lock()
	defer c.commanding.Unlock()
	if c.destroyed {
		return net.ErrClosed
	}
	return command(c.channel.cm, c.handle)
}

// answer is do for a step that follows the peer's. The kernel calls that invalid
// once the peer has withdrawn.
func (c *id) answer(command func(*abi.CM, abi.CMID) error) error {
	err := c.do(command)
	if err == unix.EINVAL {
		return errPeerLeft
	}
	return err
}

func (c *id) route() (r abi.CMRoute, err error) {
	err = c.do(func(cm *abi.CM, h abi.CMID) (err error) {
		r, err = cm.QueryRoute(h)
		return err
	})
	return r, err
}

func (c *id) setState(state cr.State) {
	c.channel.mu.Lock()
	defer c.channel.mu.Unlock()
	c.state = state
}

// after runs chore after d, unless the cm_id is destroyed first. It replaces the
// one before.
func (c *id) after(d time.Duration, chore func()) {
	c.commanding.Lock()
	defer c.commanding.Unlock()
	if c.timer != nil {
		c.timer.Stop()
	}
	if !c.destroyed {
		c.timer = time.AfterFunc(d, func() { c.channel.later(chore) })
	}
}

// destroy frees the cm_id, once. failure is why its handshake failed, or nil. It
// can sleep, so the reader leaves it to a chore.
func (c *id) destroy(failure error) {
	c.commanding.Lock()
	again := c.destroyed
	if c.destroyed = true; c.timer != nil {
		c.timer.Stop()
	}
	c.commanding.Unlock()
	if again {
		return
	}
	if err := c.channel.cm.DestroyID(c.handle); err != nil && err != net.ErrClosed {
		c.channel.log.Warn("a cm_id stays until the adapter is closed", "err", err)
	}
	c.channel.leave(c, failure)
}

// reject answers a request with privateData, and destroys the cm_id.
func (c *id) reject(privateData []byte, why error) error {
	defer c.destroy(why)
	return c.answer(func(cm *abi.CM, h abi.CMID) error { return cm.Reject(h, privateData) })
}

// refuse is reject on the manager's behalf.
func (c *id) refuse(why error) {
	_ = c.reject(refusal(why), why) // it fails only if the request is settled already
}

// deliver runs on the reader.
func (c *id) deliver(event *abi.CMEvent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handler != nil {
		c.handler(event)
		return
	}
	// Taking this step here spares the dialer a wake-up. RoCE's needs no exchange.
	if event.Type == abi.CMAddrResolved {
		err := c.do(func(cm *abi.CM, h abi.CMID) error { return cm.ResolveRoute(h, resolveTimeout) })
		errno, failed := errors.AsType[unix.Errno](err)
		if !failed {
			return
		}
		event.Type, event.Status = abi.CMRouteError, -int32(errno)
	}
	c.queue = append(c.queue, event)
	signal(c.arrived)
}

// handleWith gives the queued and all later events to handler, which must not block.
func (c *id) handleWith(handler func(*abi.CMEvent)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, event := range c.queue {
		handler(event)
	}
	c.handler, c.queue = handler, nil
}

// next waits for an event, which awaited describes. It has one caller at a time.
func (c *id) next(ctx context.Context, deadline time.Time, awaited string) (*abi.CMEvent, error) {
	timeout := time.NewTimer(time.Until(deadline))
	defer timeout.Stop()
	for {
		if event := c.take(); event != nil {
			return event, nil
		}
		select {
		case <-c.arrived:
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-c.channel.stopped:
			return nil, c.channel.err
		case <-timeout.C:
			return nil, fmt.Errorf("the handshake timed out waiting for %s: %w", awaited, os.ErrDeadlineExceeded)
		}
	}
}

func (c *id) take() (event *abi.CMEvent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.queue) > 0 {
		event, c.queue = c.queue[0], c.queue[1:]
	}
	return event
}

// signal wakes the receiver of a channel that has room for one token.
func signal(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}
