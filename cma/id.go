package cma

import (
	"context"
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
	// advance, if set, sees each event before it is queued, and tells whether it
	// has dealt with it.
	advance func(*abi.CMEvent) (bool, error)
	queue   []*abi.CMEvent
	room    [1]*abi.CMEvent // for a queue of the usual length
	failed  func(error)     // if set, is told of failure
	failure error           // what next returns once the queue is empty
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

func (c *id) route() (r abi.CMEnds, err error) {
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

// after runs f after d, unless the cm_id is destroyed first. It replaces the one
// before, and a nil f only does that.
func (c *id) after(d time.Duration, f func()) {
	c.commanding.Lock()
	defer c.commanding.Unlock()
	if c.timer != nil {
		c.timer.Stop()
	}
	if c.timer = nil; f != nil && !c.destroyed {
		c.timer = time.AfterFunc(d, f)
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

// confirmed stands for every dialer's confirmation, which carries nothing.
var confirmed = &abi.CMEvent{Type: abi.CMEstablished}

// deliver runs on the reader.
func (c *id) deliver(event *abi.CMEvent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handler != nil {
		c.handler(event)
		return
	}
	if c.advance != nil {
		if taken, err := c.advance(event); err != nil {
			c.failLocked(err)
			return
		} else if taken {
			return
		}
	}
	kept := confirmed
	if event.Type != abi.CMEstablished || c.advance != nil {
		kept = new(*event)
	}
	if len(c.queue) == 0 {
		c.queue = c.room[:0]
	}
	c.queue = append(c.queue, kept)
	signal(c.arrived)
}

// fail ends the wait for events. The first cause stays.
func (c *id) fail(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(cause)
}

func (c *id) failLocked(cause error) {
	if c.failure == nil {
		c.failure = cause
	}
	if c.failed != nil {
		c.failed(c.failure)
	}
	signal(c.arrived)
}

// onFailure has tell hear of a failure, also of one that has happened. It must not block.
func (c *id) onFailure(tell func(error)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failed = tell; c.failure != nil {
		tell(c.failure)
	}
}

// timedOut is the failure of a handshake whose time is up.
func timedOut(awaited string) error {
	return fmt.Errorf("the handshake timed out waiting for %s: %w", awaited, os.ErrDeadlineExceeded)
}

// handleWith gives the queued and all later events to handler, which must neither
// block nor keep an event.
func (c *id) handleWith(handler func(*abi.CMEvent)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, event := range c.queue {
		handler(event)
	}
	c.handler, c.advance, c.queue = handler, nil, nil
}

// next waits for an event. It has one caller at a time.
func (c *id) next(ctx context.Context) (*abi.CMEvent, error) {
	for {
		if event, err := c.take(); event != nil || err != nil {
			return event, err
		}
		select {
		case <-c.arrived:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (c *id) take() (event *abi.CMEvent, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.queue) == 0 {
		return nil, c.failure
	}
	event, c.queue[0] = c.queue[0], nil
	c.queue = c.queue[1:]
	return event, nil
}

// signal wakes the receiver of a channel that has room for one token.
func signal(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}
