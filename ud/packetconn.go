package ud

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
)

const network = "rdma-ud"

// PacketConn is an [Endpoint] as a [net.PacketConn], whose addresses are [Addr]
// values. It behaves as a UDP socket does, and is safe for concurrent use.
type PacketConn struct {
	e         *Endpoint
	deadlines queue.Deadlines
}

// PacketConn returns the endpoint's one PacketConn. The two share their
// datagrams, and closing either closes both.
func (e *Endpoint) PacketConn() *PacketConn { return &e.conn }

// ReadFrom waits for a datagram. It cuts one that is longer than p without an
// error, and waits on while the link is down.
func (c *PacketConn) ReadFrom(p []byte) (int, net.Addr, error) {
	m, err := c.e.receive(c.deadlines.Read.Context(), p, true)
	if err != nil && !errors.Is(err, io.ErrShortBuffer) {
		return 0, nil, c.opError("read", nil, err)
	}
	return m.Len, m.From, nil
}

// WriteTo sends p as one datagram to addr, which must be an [Addr] or a pointer
// to one. It is [Endpoint.SendTo] otherwise.
func (c *PacketConn) WriteTo(p []byte, addr net.Addr) (int, error) {
	to, ok := addr.(Addr)
	if pointer, _ := addr.(*Addr); pointer != nil {
		to, ok = *pointer, true
	}
	if !ok {
		return 0, c.opError("write", nil, fmt.Errorf("the address is a %T, not a ud.Addr: %w", addr, os.ErrInvalid))
	}
	if err := c.e.send(c.deadlines.Write.Context(), p, to, provider.OpSend, 0); err != nil {
		return 0, c.opError("write", to, err)
	}
	return len(p), nil
}

// Close is [Endpoint.Close].
func (c *PacketConn) Close() error { return c.opError("close", nil, c.e.Close()) }

// LocalAddr is [Endpoint.LocalAddr].
func (c *PacketConn) LocalAddr() net.Addr { return c.e.LocalAddr() }

// MaxPayload is [Endpoint.MaxPayload].
func (c *PacketConn) MaxPayload() int { return c.e.MaxPayload() }

// SetDeadline sets both deadlines.
func (c *PacketConn) SetDeadline(t time.Time) error { return c.opError("set", nil, c.deadlines.Set(t)) }

// SetReadDeadline sets the deadline of blocked and future reads. Zero clears it.
func (c *PacketConn) SetReadDeadline(t time.Time) error {
	return c.opError("set", nil, c.deadlines.Read.Set(t))
}

// SetWriteDeadline sets the deadline of blocked and future writes. Zero clears it.
func (c *PacketConn) SetWriteDeadline(t time.Time) error {
	return c.opError("set", nil, c.deadlines.Write.Set(t))
}

func (c *PacketConn) opError(op string, peer net.Addr, err error) error {
	if err == nil {
		return nil
	}
	if err == context.Canceled { // only a deadline cancels these contexts
		err = os.ErrDeadlineExceeded
	}
	return &net.OpError{Op: op, Net: network, Source: c.e.LocalAddr(), Addr: peer, Err: err}
}
