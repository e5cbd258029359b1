package cma

import (
	"sync"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/rc"
)

// disconnectTimeout is how long a closed connection's cm_id waits for the peer's
// answer. Only while it lives does the kernel send a lost disconnect again,
// which it does every 5 s.
const disconnectTimeout = 12 * time.Second

// connection ties a cm_id to the endpoint whose QP it has connected.
type connection struct {
	id       *id
	ep       *rc.Endpoint
	gids     *route.Picker
	gidIndex int // the source GID's

	mu sync.Mutex
	// failure is why the handshake failed.
	failure error
	// settled is set once the peer has nothing more to say, and released once
	// the endpoint is closed. The cm_id goes when both are.
	settled, released bool
}

// establish hands the endpoint out if its handshake ended well, and else closes
// it. Destroying the cm_id then rejects the peer.
func (c *connection) establish(err error) (*rc.Endpoint, error) {
	if err != nil {
		c.mu.Lock()
		c.failure, c.settled = err, true
		c.mu.Unlock()
		c.ep.Abort(err)
		_ = c.ep.Close() // it has nothing to add to err
		return nil, err
	}
	c.id.after(0, nil)
	c.id.setState(cr.StateConnected)
	c.id.handleWith(c.handle)
	c.id.channel.log.Debug("connected", "peer", c.ep.RemoteAddr())
	return c.ep, nil
}

// handle must not block.
func (c *connection) handle(event *abi.CMEvent) {
	var cause error
	switch event.Type {
	case abi.CMDisconnected:
	case abi.CMRejected:
		cause = errPeerLeft // its Accept gave up while our confirmation was on the way
	case abi.CMDeviceRemoval, abi.CMAddrChange:
		cause = eventError(event)
	default:
		// A neighbour's update also raises "unreachable". The QP finds out if it is true.
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.settled = true; c.released {
		c.id.channel.later(c.destroy)
		return
	}
	c.id.setState(cr.StateDisconnected)
	c.ep.NotifyPeerGone(cause)
}

// disconnect runs when the QP is gone. rdma_cm has one message for a clean end
// and any other.
func (c *connection) disconnect(bool) {
	if !c.gids.Stranded(c.gidIndex) {
		_ = c.id.do((*abi.CM).Disconnect) // destroying the cm_id tries again, and reports
		return
	}
	// The message would fail, and so is left to the cm_id's turn: see turn.go.
	c.mu.Lock()
	defer c.mu.Unlock()
	c.settled = true
}

// release runs when the endpoint is closed.
func (c *connection) release() {
	c.mu.Lock()
	c.released = true
	settled := c.settled
	c.id.setState(cr.StateDestroy)
	c.mu.Unlock()
	if settled {
		c.destroy()
	} else {
		c.id.after(disconnectTimeout, func() { c.id.channel.later(c.destroy) })
	}
}

func (c *connection) destroy() { c.id.destroy(c.failure) }
