package cr

import (
	"context"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"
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
	addr = unmapped(addr)
	if request == nil {
		return nil, handshakeError(addr, errors.New("request function is nil"))
	}
	r, err := p.startDial(ctx, addr)
	if err != nil {
		return nil, handshakeError(addr, err)
	}
	m, err := request(r.local)
	if err == nil {
		err = ctx.Err()
	}
	if err == nil {
		err = r.offer(m)
	}
	if err != nil {
		r.destroy(err)
	}
	r.await(ctx)
	if err := r.Err(); err != nil {
		<-r.reaped
		return nil, err
	}
	return r, nil
}

func (p *Poller) startDial(ctx context.Context, addr netip.AddrPort) (*Record, error) {
	p.mu.Lock()
	err := p.closed
	p.mu.Unlock()
	if err == nil {
		err = ctx.Err()
	}
	if err != nil {
		return nil, err
	}
	fd, local, err := dialSocket(addr)
	if err != nil {
		return nil, err
	}
	r := &Record{fd: fd, local: local, remote: addr}
	return r, p.adopt(r, StateConnPending)
}

func (r *Record) offer(m Message) error {
	b, err := encode(opRequest, m, r.local, versionCurrent)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state == StateConnPending {
		r.request, r.dialed = b, m.Type
		r.sendRequest(unix.EPOLL_CTL_ADD)
	}
	return nil
}

// sendRequest is first tried by Connect, which spares the poller a wake-up
// whenever TCP has connected by then. A failed connect shows as the error of
// the write. It needs r.mu.
func (r *Record) sendRequest(epollOp int) {
	var events uint32
	switch err := send(r.fd, r.request); err {
	case nil:
		r.request, events = nil, unix.EPOLLIN
		r.setState(StateRepPending)
	case unix.EAGAIN:
		events = unix.EPOLLOUT
	default:
		r.lost(err)
		return
	}
	if err := r.p.watch(epollOp, r.fd, r.id, events); err != nil {
		r.mark(err)
	}
}

// takeReply needs r.mu.
func (r *Record) takeReply() error {
	f, ok, err := r.take(opReply, opReject, opRefuse)
	switch {
	case !ok:
		return err
	case f.op != opReply:
		return &RejectError{PrivateData: f.PrivateData, ByManager: f.op == opRefuse}
	case f.Type != r.dialed:
		return protocolErrorf("reply for %v to a request for %v", f.Type, r.dialed)
	}
	r.peer = f.Message
	r.setState(StateRTUPending)
	r.settle()
	return nil
}

// Confirm tells the listener that the dialer's queue pair is ready, which
// connects the record. An RC record keeps its socket to notice a disconnect.
// A UD record closes it, and stays until Destroy. If the message cannot be
// sent, the record is destroyed.
func (r *Record) Confirm() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.expect(StateRTUPending, "Confirm"); err != nil {
		return err
	}
	if r.peer.Type == RC {
		if err := setOptions(r.fd, keepAliveOptions(r.p.cfg.KeepAlive)...); err != nil {
			return r.abort(err)
		}
	}
	if err := r.transmit(readyWord); err != nil {
		return err
	}
	r.establish()
	return nil
}
