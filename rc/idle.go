package rc

import (
	"cmp"
	"errors"
	"io"
	"net"
)

var (
	errUnread = errors.New("the peer has sent bytes that nobody has read")
	errEnded  = errors.New("the connection has failed")
)

// CheckIdle is for a pool that is about to use a connection again. It returns nil
// if a Read would block, [io.EOF] if the peer has ended its stream, and another
// error if bytes wait or the connection has failed. It neither blocks nor reads.
func (c *Conn) CheckIdle() (err error) {
	e := c.e
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.progress()
	c.takeFrames()
	switch {
	case e.closing:
		err = net.ErrClosed
	case c.flow.Unread() > 0:
		err = errUnread
	case c.flow.FINReceived:
		err = io.EOF
	case !e.up:
		err = cmp.Or(e.failure, e.disconnectErr, errEnded)
	}
	return c.opError("read", err)
}
