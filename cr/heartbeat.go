package cr

import (
	"time"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
)

// A proxy answers TCP's keepalive probes itself and does not count them as traffic, so
// two ends that have announced heartbeats send real bytes. A missing one is no failure,
// since a stopped process keeps its connections.

// minKeepAlive is the least that TCP counts.
const minKeepAlive = 2 * time.Second

func (c *conn) heartbeatInterval() time.Duration {
	return max(c.p.cfg.KeepAlive, minKeepAlive) / 3
}

// firstHeartbeat sets TCP's time limit, which from now on starts with the
// heartbeat after the peer's loss. It takes the lock.
func (c *conn) firstHeartbeat() {
	c.locked(func() {
		if c.State() == record.Connected {
			_ = c.socket.SetKeepAlive(2 * c.heartbeatInterval()) // else a listener's longer limit stands, or TCP's own
		}
	})
	c.heartbeat()
}

// heartbeat takes the lock.
func (c *conn) heartbeat() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.State() != record.Connected {
		return
	}
	switch err := c.socket.Send([]byte(dcm.Heartbeat)); err {
	case nil, sys.EAGAIN:
		c.After(c.heartbeatInterval(), c.heartbeat)
	case sys.EPIPE, sys.ECONNRESET: // receive finds out whether the disconnect word came first
	default:
		c.lost(err)
	}
}
