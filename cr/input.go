package cr

import (
	"fmt"
	"log/slog"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi/sockcall"
)

// step is how the poller acts on a record. It runs f under r.mu, and reports a
// disconnect that f found once the lock is released.
func (r *Record) step(f func()) {
	r.mu.Lock()
	before := r.disconnected
	f()
	if r.disconnected == before {
		r.mu.Unlock()
		return
	}
	notify, err := r.onDisconnect, r.disconnectErr
	r.onDisconnect = nil
	r.mu.Unlock()
	r.log(slog.LevelDebug, "peer disconnected", err)
	if notify != nil {
		notify(err)
	}
}

// socketReady ignores which events epoll gave: read returns the bytes that
// came before a reset first, and those tell a clean close from a crash. It
// needs r.mu, as does all below.
func (r *Record) socketReady() {
	if r.fd == noSocket || r.state == StateDestroy {
		return
	}
	if r.state == StateConnPending {
		r.sendRequest(unix.EPOLL_CTL_MOD)
		return
	}
	var buf [256]byte // holds all that a peer may ever send
	n, err := sockcall.Read(r.fd, buf[:])
	switch {
	case n > 0:
		r.in = append(r.in, buf[:n]...)
		r.consume()
	case err != unix.EAGAIN && err != unix.EINTR:
		r.lost(err)
	}
}

// consume acts on every whole message that the record's state can use.
func (r *Record) consume() {
	for len(r.in) > 0 {
		before := r.state
		var err error
		switch r.state {
		case StateRepPending:
			err = r.takeReply()
		case StateRTUPending:
			err = errPeerLeft // any byte is a disconnect
		case StateAccepting:
			err = r.takeRequest()
		case StateAcceptingData:
			err = r.checkEarlyInput()
		case StateAccepted:
			err = r.takeConfirmation()
		case StateConnected:
			r.takeDisconnect()
		}
		if err != nil {
			r.mark(err)
		}
		if r.state == before {
			return
		}
	}
	r.in = nil
}

// take removes the next message from the input, if all of it is there.
func (r *Record) take(want ...op) (f frame, ok bool, err error) {
	f, err = decode(r.in, want...)
	r.in = r.in[f.size:]
	return f, f.size > 0, err
}

// lost handles the end of the TCP connection. errno is nil for end of file.
func (r *Record) lost(errno error) {
	closed := errno == nil || errno == unix.ECONNRESET || errno == unix.EPIPE
	var cause error
	switch {
	case r.state == StateConnected:
		cause = errPeerCrashed
	case !closed:
		r.mark(errno)
		return
	case r.state == StateConnPending || r.state == StateRepPending:
		cause = ErrNoReply
	default:
		cause = errPeerLeft
	}
	if errno != nil {
		cause = fmt.Errorf("%w: %w", cause, errno)
	}
	if r.state == StateConnected {
		r.peerGone(cause)
	} else {
		r.mark(cause)
	}
}

// transmit sends a step of the handshake, which fails if that does.
func (r *Record) transmit(b []byte) error {
	if err := send(r.fd, b); err != nil {
		r.lost(err)
	}
	return r.failure()
}

// expect returns the error for a call that the record's state does not allow.
func (r *Record) expect(s State, call string) error {
	if r.state == s || r.state == StateDestroy {
		return r.failure()
	}
	return fmt.Errorf("cr: %s needs a record in state %v, and this one is in %v", call, s, r.state)
}

// establish completes the handshake. UD has no use for the socket after it.
func (r *Record) establish() {
	r.established = true
	if r.peer.Type == UD {
		r.in = nil
		r.closeSocket()
	}
	r.setState(StateConnected)
	r.settle()
}
