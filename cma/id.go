package cma

import (
	"net"
	"sync"
	"time"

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
	commanding  sync.Mutex
	handle      abi.CMID
	destruction *task // set once it has begun
	timer       *time.Timer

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
	if c.destruction != nil {
		return net.ErrClosed
	}
	return command(c.channel.cm, c.handle)
}

// answer is do for a step that follows the peer's.
func (c *id) answer(command func(*abi.CM, abi.CMID) error) error { return answerError(c.do(command)) }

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
	if c.timer = nil; f != nil && c.destruction == nil {
		c.timer = time.AfterFunc(d, f)
	}
}
