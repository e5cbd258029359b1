package cma

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/verbs"
)

// owner is a handshake, a binding or the device's watch. The reader calls it.
type owner interface {
	// handle must neither block nor keep the event.
	handle(event *abi.CMEvent, of *id)
	// Fail tells that no more events will come.
	Fail(cause error)
}

// id is a cm_id.
type id struct {
	t     *transport
	key   uint64
	owner owner
	space abi.PortSpace
	freed func() // if set, runs when the kernel has freed the cm_id

	// mu is held across a command, so that none can reach another cm_id that has
	// been given this one's number.
	mu        sync.Mutex
	number    abi.CMID
	destroyed chan struct{} // made when the destruction is queued, and closed after it
	rejectErr error         // set when destroyed is closed
}

// register gives c its key, and from then on its events.
func (t *transport) register(c *id) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastKey++
	c.t, c.key = t, t.lastKey
	t.ids[c.key] = c
	return t.err
}

// create makes c's cm_id. The caller must destroy it even if that fails.
func (t *transport) create(c *id) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.number = abi.NoCMID
	if err = t.register(c); err == nil {
		c.number, err = t.node.CreateID(c.key, c.space)
	}
	if err != nil {
		return fmt.Errorf("create a cm_id: %w", err)
	}
	return nil
}

// do runs commands, unless the cm_id is being destroyed.
func (c *id) do(commands func(*abi.CM, abi.CMID) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.destroyed != nil {
		return net.ErrClosed
	}
	return commands(c.t.node, c.number)
}

func (c *id) queryRoute() (ends abi.CMEnds, err error) {
	err = c.do(func(node *abi.CM, number abi.CMID) (err error) {
		ends, err = node.QueryRoute(number)
		return err
	})
	return ends, err
}

// The keys of the destroyer's pool, so that a Close does not wait behind a flood.
var plainQueue, refusalQueue, joinQueue = verbs.Peer{0}, verbs.Peer{1}, verbs.Peer{2}

// destroy queues the cm_id's destruction, once, and returns a channel that is closed
// after it. Unless rejection is nil, the peer first gets that as private data.
func (c *id) destroy(rejection []byte) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.destroyed != nil {
		return c.destroyed
	}
	c.destroyed = make(chan struct{})
	t, queue, refusals := c.t, plainQueue, 0
	if rejection != nil {
		queue, refusals = refusalQueue, 1
	}
	t.mu.Lock()
	t.refusals += refusals
	t.mu.Unlock()
	t.destroyer.pool.Go(queue, func() {
		if c.number != abi.NoCMID {
			t.destroyer.run(func() { c.free(rejection) })
		}
		t.mu.Lock()
		delete(t.ids, c.key)
		t.refusals -= refusals
		t.refused.Broadcast()
		t.mu.Unlock()
		if c.freed != nil {
			c.freed()
		}
		close(c.destroyed)
	})
	return c.destroyed
}

func (c *id) free(rejection []byte) {
	if rejection != nil {
		c.rejectErr = answerError(c.t.node.Reject(c.number, rejection))
	}
	if err := c.t.node.DestroyID(c.number); err != nil && err != net.ErrClosed {
		c.t.Log.Warn("a cm_id stays until the adapter is closed", "err", err)
	}
}

// close destroys the cm_id, and waits for that unless the kernel is stuck.
func (c *id) close() {
	_ = c.t.destroyer.await(context.Background(), c.destroy(nil)) // it has logged what matters
}
