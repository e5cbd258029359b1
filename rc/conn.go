package rc

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/stream"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// Conn is a byte stream over a reliable connection, and a [net.Conn] with the
// errors and deadlines of a TCP one. It is safe for concurrent use. It has no
// goroutine, and its Read and Write allocate nothing.
//
// A writer is held back once the peer's ReadBuffer is full, or after 124
// writes while the peer makes no call on its Conn at all.
type Conn struct {
	e         *Endpoint
	cfg       StreamConfig
	mr        *uverbs.MR // of flow.Ring
	deadlines queue.Deadlines
	started   atomic.Bool // StreamClient or StreamServer was called

	// Guarded by the endpoint's lane, whose lock the methods that are not exported need.
	flow   stream.Flow
	broken bool // the peer has sent a frame that Accept refused
	lent   bool // WriteTo is reading from the ring, without the lock
}

const network = "rdma"

// readable polls, and reports whether there are bytes to read at once.
func (c *Conn) readable() bool {
	c.e.progress()
	c.takeFrames()
	return c.flow.Unread() > 0 && !c.lent && !c.e.closing && !c.deadlines.Read.Passed()
}

// awaitReadable returns nil once there are bytes to read.
func (c *Conn) awaitReadable() (err error) {
	e, ctx := c.e, c.deadlines.Read.Context()
	waitErr := e.await(ctx, &e.q.Receivers, func() bool {
		c.takeFrames()
		switch {
		case e.closing:
			err = net.ErrClosed
		case ctx.Err() != nil:
			err = os.ErrDeadlineExceeded
		case c.lent:
			err = e.q.Lane.Err() // a failed lane could not wake this call
		case c.flow.Unread() > 0:
			return true
		case c.flow.FINReceived:
			err = io.EOF
		default:
			err = e.recvErr()
			if err == io.EOF {
				err = fmt.Errorf("the peer left without ending the stream: %w", io.ErrUnexpectedEOF)
			}
		}
		return err != nil
	})
	if waitErr != nil {
		return os.ErrDeadlineExceeded
	}
	return err
}

// Read reads the stream. It returns [io.EOF] only if the peer called Close or
// CloseWrite and every byte before that has been read.
func (c *Conn) Read(p []byte) (n int, err error) {
	c.e.q.Lane.Lock()
	defer c.e.q.Lane.Unlock()
	if len(p) == 0 && !c.e.closing {
		return 0, nil
	}
	if !c.readable() {
		if err := c.awaitReadable(); err != nil {
			return 0, c.opError("read", err)
		}
	}
	for n < len(p) && c.flow.Unread() > 0 {
		copied := copy(p[n:], c.flow.Readable())
		c.flow.Consume(copied)
		n += copied
	}
	c.returnCredits()
	return n, nil
}

// Write writes to the stream. It returns once p is copied and on its way.
func (c *Conn) Write(p []byte) (n int, err error) {
	e := c.e
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.progress()
	c.takeFrames()
	if e.up && !c.flow.FINSent && e.q.Senders.Empty() && !c.deadlines.Write.Passed() {
		n, err = c.postData(p)
		if err != nil {
			return n, c.opError("write", err)
		} else if n == len(p) {
			return n, nil
		}
	}
	return c.awaitWritten(p, n)
}

// awaitWritten sends p from n on. It keeps its turn to the end, so no other Write's
// bytes come between.
func (c *Conn) awaitWritten(p []byte, n int) (_ int, err error) {
	e, ctx := c.e, c.deadlines.Write.Context()
	waitErr := e.await(ctx, &e.q.Senders, func() bool {
		c.takeFrames()
		switch {
		case e.closing:
			err = net.ErrClosed
		case ctx.Err() != nil:
			err = os.ErrDeadlineExceeded
		case c.flow.FINSent:
			err = fmt.Errorf("after CloseWrite: %w", sys.EPIPE)
		case !e.up:
			err = e.sendErr()
		default:
			var sent int
			sent, err = c.postData(p[n:])
			n += sent
			return n == len(p) || err != nil
		}
		return err != nil
	})
	if waitErr != nil {
		err = os.ErrDeadlineExceeded
	}
	return n, c.opError("write", err)
}

// CloseWrite ends this side's stream, so that the peer reads [io.EOF] after the
// last byte. Reading goes on. It does not block.
func (c *Conn) CloseWrite() error {
	e := c.e
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if e.closing {
		return c.opError("close", net.ErrClosed)
	}
	if c.flow.FINSent {
		return nil
	}
	e.progress()
	c.takeFrames()
	c.sendFIN()
	e.awaitFailure()
	if err := e.sendErr(); err != ErrPeerClosed {
		return c.opError("close", err)
	}
	return nil
}

// Close ends the stream and frees the connection, as [Endpoint.Close] does. All
// that was written reaches the peer's buffer, whether or not it is reading.
// Blocked and later calls fail with [net.ErrClosed]; Close itself is idempotent.
func (c *Conn) Close() error { return c.opError("close", c.e.Close()) }

// closing is the stream's part of its endpoint's Close.
func (c *Conn) closing() {
	c.deadlines.Close()
	if c.e.streaming && !c.flow.FINSent {
		c.sendFIN() // a failure leaves it unacknowledged, which Close reports
	}
}

// LocalAddr returns this side's address at the connection manager.
func (c *Conn) LocalAddr() net.Addr { return c.e.LocalAddr() }

// RemoteAddr returns the peer's address at the connection manager.
func (c *Conn) RemoteAddr() net.Addr { return c.e.RemoteAddr() }

// Info describes the connection under the stream. Its MaxMessage means nothing.
func (c *Conn) Info() Info { return c.e.Info() }

// SetDeadline sets both deadlines.
func (c *Conn) SetDeadline(t time.Time) error { return c.opError("set", c.deadlines.Set(t)) }

// SetReadDeadline sets the deadline of blocked and future reads. Zero clears it.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.opError("set", c.deadlines.Read.Set(t)) }

// SetWriteDeadline sets the deadline of blocked and future writes. Zero clears
// it. A Write that times out says how much it wrote, and the stream stays whole.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.opError("set", c.deadlines.Write.Set(t)) }

// opError needs no lock.
func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: withErrno(op, err)}
}

// withErrno adds the errnos that a TCP connection would give. After a reset, TCP's
// first write gives ECONNRESET and its later ones EPIPE.
func withErrno(op string, err error) error {
	lost := errors.Is(err, ErrPeerLost)
	if lost || errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("%w: %w", err, sys.ECONNRESET)
	}
	if op == "write" && (lost || errors.Is(err, ErrPeerClosed)) {
		err = fmt.Errorf("%w: %w", err, sys.EPIPE)
	}
	return err
}
