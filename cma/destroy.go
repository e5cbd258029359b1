package cma

import (
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/abi"
)

// Destroying a cm_id sends the reject or disconnect that it still owes, on the
// device's QP 1, and sleeps until that send has completed. The send fails if the
// cm_id's address has gone. When two such failures overlap, Linux 6.1's rxe can
// leave a send in the queue for good, and no signal ends the sleep.
//
// So the process destroys one cm_id at a time. That leaves the sends of other
// processes and of the kernel's timers, and so the wait has a limit too.

// turn is held while a cm_id is destroyed. Nobody waits for it with a lock that
// the reader takes.
var turn sync.Mutex

const (
	// turnLength is when others stop waiting for a destruction that is stuck.
	turnLength = time.Second
	// destroyTimeout is when its caller does, and the kernel starts to complain.
	destroyTimeout = 10 * time.Second
)

var errStuck = fmt.Errorf("the kernel has not freed a cm_id whose last message is stuck in the device, "+
	"and a thread stays behind to wait for it: %w", os.ErrDeadlineExceeded)

// inTurn runs commands that destroy a cm_id. After length it lets the next ones
// start, and after timeout it leaves them running.
func inTurn(length, timeout time.Duration, commands func() error) error {
	turn.Lock()
	endTurn := sync.OnceFunc(turn.Unlock)
	defer endTurn()
	done := make(chan error, 1)
	go func() { done <- commands() }()
	for _, wait := range []time.Duration{length, timeout - length} {
		select {
		case err := <-done:
			return err
		case <-time.After(wait):
			endTurn()
		}
	}
	return errStuck
}

// destroy frees the cm_id, once. failure is why its handshake failed, or nil. It
// can sleep, so the reader leaves it to a chore.
func (c *id) destroy(failure error) {
	_ = c.destroyAfter(func(*abi.CM, abi.CMID) error { return nil }, failure) // it has logged what matters
}

// reject answers a request with privateData, and destroys the cm_id.
func (c *id) reject(privateData []byte, why error) error {
	return answerError(c.destroyAfter(func(cm *abi.CM, h abi.CMID) error { return cm.Reject(h, privateData) }, why))
}

// refuse is reject on the manager's behalf.
func (c *id) refuse(why error) {
	_ = c.reject(refusal(why), why) // the dialer's own time limit stands in for a reject that fails
}

// destroyAfter runs the cm_id's last command in the same turn, and returns its result.
func (c *id) destroyAfter(last func(*abi.CM, abi.CMID) error, failure error) error {
	c.commanding.Lock()
	again := c.destroyed
	if c.destroyed = true; c.timer != nil {
		c.timer.Stop()
	}
	c.commanding.Unlock()
	if again {
		return net.ErrClosed
	}
	ch := c.channel
	defer ch.leave(c, failure)
	err := inTurn(turnLength, destroyTimeout, func() error {
		result := last(ch.cm, c.handle)
		if err := ch.cm.DestroyID(c.handle); err != nil && err != net.ErrClosed {
			ch.log.Warn("a cm_id stays until the adapter is closed", "err", err)
		}
		return result
	})
	if err == errStuck {
		ch.log.Warn("a cm_id is left to the kernel", "err", err)
	}
	return err
}
