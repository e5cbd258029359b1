package cr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
)

// Connect opens a TCP connection to addr, sends a request, and returns once a
// valid reply for the same type of queue pair is in. The caller then readies
// its queue pair and calls Confirm, or gives up with Destroy.
//
// request supplies the message. It is called at most once, on the caller's
// goroutine and while TCP connects, with the socket's local address.
//
// On error no socket or record is left. The error wraps request's error, an
// errno, ctx.Err(), os.ErrDeadlineExceeded for Config.HandshakeTimeout, a
// *RejectError, ErrNoReply, ErrProtocol or net.ErrClosed.
func (p *Poller) Connect(ctx context.Context, addr netip.AddrPort, request func(local netip.AddrPort) (Message, error)) (*Record, error) {
	c := &conn{remote: unmapped(addr)}
	err := cmp.Or(p.records.Err(), ctx.Err())
	if request == nil {
		err = errors.New("request function is nil")
	}
	if err == nil {
		c.socket, c.local, err = sys.DialTCP(sys.OriginOf(ctx), c.remote)
	}
	if err == nil {
		err = p.add(c, record.ConnPending)
	}
	if err != nil {
		return nil, handshakeError(c.remote, err)
	}
	c.limit(record.Connected, p.cfg.HandshakeTimeout)

	m, err := request(c.local)
	if err = cmp.Or(err, ctx.Err()); err == nil {
		err = c.offer(m.wire())
	}
	if err != nil {
		c.Mark(err)
	}
	_ = c.Await(ctx, record.RTUPending) // Err has the cause
	// Bytes that came with the reply are handled under the lock.
	c.locked(func() {
		err = c.public().Err()
		if c.sentRequest && c.peer.Size == 0 && (errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded)) {
			err = fmt.Errorf("%w (TCP connected and took the request: either the listener has not answered it yet, "+
				"or the program on that port does not speak RDMA)", err)
		} else if errors.Is(err, ErrNoReply) {
			err = fmt.Errorf("%w (the program on that port may not speak RDMA)", err)
		}
	})
	if err != nil {
		<-c.Reaped()
		return nil, err
	}
	return c.public(), nil
}

func unmapped(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

func (c *conn) offer(m dcm.Message) error {
	b, err := dcm.EncodeFrame(dcm.OpRequest, m, c.local, dcm.Version)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && c.State() == record.ConnPending {
		c.request, c.dialed, c.heartbeats = b, m.Type, m.Heartbeats
		c.sendRequest(c.p.epoll.Add)
	}
	return err
}

// sendRequest is first tried by Connect, which spares the poller a wake-up
// whenever TCP has connected by then. A failed connect shows as the error of
// the write, and EAGAIN means that TCP is still connecting.
func (c *conn) sendRequest(watch func(sys.Socket, uint64, sys.Interest) error) {
	next := sys.Writable
	switch err := c.socket.Send(c.request); err {
	case nil:
		c.request, c.sentRequest, next = nil, true, sys.Readable
		c.Advance(record.RepPending)
	case sys.EAGAIN:
	default:
		c.lost(err)
		return
	}
	if err := watch(c.socket, c.ID(), next); err != nil {
		c.Mark(err)
	}
}

func (c *conn) takeReply() error {
	f, err := c.take(dcm.OpReply, dcm.OpReject, dcm.OpRefuse)
	switch {
	case f.Size == 0:
		return err
	case f.Op != dcm.OpReply:
		return &RejectError{PrivateData: f.PrivateData, ByManager: f.Op == dcm.OpRefuse}
	case f.Type != c.dialed:
		return protocolErrorf("reply for %v to a request for %v", QPType(f.Type), QPType(c.dialed))
	}
	c.peer = f
	c.Advance(record.RTUPending)
	return nil
}

// Confirm tells the listener that the dialer's queue pair is ready, which
// connects the record. An RC record keeps its socket to notice a disconnect.
// A UD record closes it, and stays until Destroy. If the message cannot be
// sent, the record is destroyed.
func (r *Record) Confirm() error {
	c := r.conn()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.expect(record.RTUPending, "Confirm"); err != nil {
		return err
	}
	// With heartbeats, firstHeartbeat sets the limit.
	if c.peer.Type == dcm.RC && (!c.heartbeats || !c.peer.Heartbeats) {
		if err := c.socket.SetKeepAlive(c.p.cfg.KeepAlive); err != nil {
			return c.abort(err)
		}
	}
	if err := c.send([]byte(dcm.ReadyWord)); err != nil {
		return err
	}
	c.establish()
	return nil
}
