package cma

import (
	"net"
	"slices"

	"github.com/purerdma/purerdma/internal/abi"
)

// destroy frees the cm_id, once. failure is why its handshake failed, or nil. It
// can sleep, so the reader leaves it to a chore.
func (c *id) destroy(failure error) {
	if destruction, first := c.startDestruction(nil, failure); first {
		_ = c.channel.turns.await(destruction) // it has logged what matters
	}
}

// reject answers a request with privateData, and destroys the cm_id.
func (c *id) reject(privateData []byte, why error) error {
	privateData = slices.Clone(privateData) // the task can outlive this call
	destruction, first := c.startDestruction(func(cm *abi.CM, h abi.CMID) error { return cm.Reject(h, privateData) }, why)
	if !first {
		return net.ErrClosed
	}
	return answerError(c.channel.turns.await(destruction))
}

// refuse is reject on the manager's behalf.
func (c *id) refuse(why error) {
	_ = c.reject(refusal(why), why) // the dialer's own time limit stands in for a reject that fails
}

// startDestruction returns the task that destroys the cm_id, and whether this call
// began it. The task's result is that of last, which if set runs in the same turn.
func (c *id) startDestruction(last func(*abi.CM, abi.CMID) error, failure error) (_ *task, first bool) {
	c.commanding.Lock()
	defer c.commanding.Unlock()
	if c.destruction != nil {
		return c.destruction, false
	}
	if c.timer != nil {
		c.timer.Stop()
	}
	ch := c.channel
	c.destruction = startTask(func() error {
		defer ch.leave(c, failure)
		return ch.turns.take(func() (result error) {
			if last != nil {
				result = last(ch.cm, c.handle)
			}
			if err := ch.cm.DestroyID(c.handle); err != nil && err != net.ErrClosed {
				ch.log.Warn("a cm_id stays until the adapter is closed", "err", err)
			}
			return result
		})
	})
	return c.destruction, true
}
