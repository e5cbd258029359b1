package cma

import (
	"context"

	"github.com/purerdma/purerdma/internal/abi"
)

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
