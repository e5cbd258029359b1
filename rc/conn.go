package rc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/purerdma/purerdma/internal/deadline"
)

// Conn is a byte stream over a reliable connection, and a [net.Conn] with the
// errors and deadlines of a TCP one. It is safe for concurrent use. It has no
// goroutine, and its Read and Write allocate nothing.
//
// A writer is held back once the peer's ReadBuffer is full, or after 124
// writes while the peer makes no call on its Conn at all.
type Conn struct {
	e       *Endpoint
	cfg     StreamConfig
	started atomic.Bool

	readDeadline, writeDeadline deadline.Deadline
	// writeMu keeps each Write in one piece. Its waiters need no waking of
	// their own, because whatever ends theirs also ends its holder's.
	writeMu sync.Mutex

	// Guarded by e.mu.
	in      inbound
	out     outbound
	greeted bool // the hellos are through
	broken  bool // the peer has sent a false frame
}

const network = "rdma"

// await is Endpoint.await with the stream's frames taken care of.
func (c *Conn) await(try func() (bool, error)) (err error) {
	if waitErr := c.e.await(context.Background(), nil, func() (done bool) {
		if c.e.closing {
			err = net.ErrClosed
			return true
		}
		c.pump()
		done, err = try()
		return done || err != nil
	}); waitErr != nil {
		return waitErr
	}
	return err
}

// whenReadable calls take, under the lock, once there are bytes to read.
func (c *Conn) whenReadable(take func()) error {
	return c.await(func() (bool, error) {
		switch in := &c.in; {
		case c.readDeadline.Passed():
			return false, os.ErrDeadlineExceeded
		case in.lent:
			return false, nil
		case in.received > in.consumed:
			take()
			return true, nil
		case in.fin:
			return false, io.EOF
		}
		if err := c.e.recvEnded(); err != io.EOF {
			return false, err
		}
		return false, fmt.Errorf("the peer left without ending the stream: %w", io.ErrUnexpectedEOF)
	})
}

// Read reads the stream. It returns [io.EOF] only if the peer called Close or
// CloseWrite and every byte before that has been read.
func (c *Conn) Read(p []byte) (n int, err error) {
	if len(p) == 0 {
		return 0, c.opError("read", c.await(func() (bool, error) { return true, nil }))
	}
	err = c.whenReadable(func() {
		for n < len(p) && c.in.received > c.in.consumed {
			copied := copy(p[n:], c.in.readable())
			c.in.consumed += uint64(copied)
			n += copied
		}
		c.returnCredits()
	})
	return n, c.opError("read", err)
}

// Write writes to the stream. It returns once p is copied and on its way.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	err = c.await(func() (bool, error) {
		if c.writeDeadline.Passed() {
			return false, os.ErrDeadlineExceeded
		}
		if c.out.fin {
			return false, fmt.Errorf("after CloseWrite: %w", syscall.EPIPE)
		}
		if blocked, err := c.e.sendBlocked(); blocked {
			return false, err
		}
		for {
			sent, err := c.postData(p[n:])
			if n += sent; sent == 0 || n == len(p) {
				return n == len(p), err
			}
		}
	})
	if errors.Is(err, ErrPeerClosed) {
		err = fmt.Errorf("%w: %w", err, syscall.EPIPE)
	}
	return n, c.opError("write", err)
}

// CloseWrite ends this side's stream, so that the peer reads [io.EOF] after the
// last byte. Reading goes on. It does not block.
func (c *Conn) CloseWrite() error {
	return c.opError("close", c.await(func() (bool, error) {
		if c.sendFIN() != nil {
			return true, c.e.report()
		}
		return true, nil
	}))
}

func (c *Conn) sendFIN() error {
	if c.out.fin {
		return nil
	}
	c.out.fin = true
	c.e.cq.Wake() // for a Write that is waiting
	if c.canPost() {
		return c.postEmpty(headerFIN)
	}
	if _, err := c.e.sendBlocked(); err != ErrPeerClosed {
		return err
	}
	return nil
}

// Close ends the stream and frees the connection, as [Endpoint.Close] does. All
// that was written reaches the peer's buffer, whether or not it is reading.
// Blocked and later calls fail with [net.ErrClosed]; Close itself is idempotent.
func (c *Conn) Close() error { return c.opError("close", c.e.Close()) }

// release frees the stream's part of its endpoint.
func (c *Conn) release() error {
	c.readDeadline.Set(time.Time{})
	c.writeDeadline.Set(time.Time{})
	if c.in.mr == nil {
		return nil
	}
	return c.in.mr.Close()
}

// LocalAddr returns this side's address at the connection manager.
func (c *Conn) LocalAddr() net.Addr { return c.e.LocalAddr() }

// RemoteAddr returns the peer's address at the connection manager.
func (c *Conn) RemoteAddr() net.Addr { return c.e.RemoteAddr() }

// Info describes the connection under the stream. Its MaxMessage means nothing.
func (c *Conn) Info() Info { return c.e.Info() }

// SetDeadline sets both deadlines.
func (c *Conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}

// SetReadDeadline sets the deadline of blocked and future reads. Zero clears it.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.readDeadline) }

// SetWriteDeadline sets the deadline of blocked and future writes. Zero clears
// it. A Write that times out says how much it wrote, and the stream stays whole.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *Conn) setDeadlines(t time.Time, deadlines ...*deadline.Deadline) error {
	c.e.mu.Lock()
	defer c.e.mu.Unlock()
	if c.e.closing {
		return c.opError("set", net.ErrClosed)
	}
	for _, d := range deadlines {
		d.Set(t)
	}
	return nil
}

func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}
