package cr

import (
	"bytes"
	"fmt"

	"golang.org/x/sys/unix"
)

// OnDisconnect has f called when the peer of a connected RC record goes. err
// is nil if the peer disconnected cleanly. Otherwise (a crash, a reset, a
// keepalive timeout, stray bytes) it is an error that does not wrap io.EOF.
// The socket is closed by then, and the record stays until Destroy.
//
// f runs at most once, with no lock held: on the poller's goroutine, which it
// must not wait for, or before OnDisconnect returns if the peer has already
// gone. It is not called when this side ends the connection, though a call that
// is under way may end after Destroy returns and before Reaped is closed. A
// later f replaces one that has not run.
func (r *Record) OnDisconnect(f func(err error)) {
	r.mu.Lock()
	gone, err := r.disconnected, r.disconnectErr
	if !gone && r.state != StateDestroy {
		r.onDisconnect = f
	}
	r.mu.Unlock()
	if gone && f != nil {
		f(err)
	}
}

// Disconnect tells a connected RC peer that this is a clean close, and
// destroys the record. On any other record it is the same as Destroy.
func (r *Record) Disconnect() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state == StateConnected && r.fd != noSocket {
		// Only this message can follow one that is not yet acknowledged, so
		// only here could Nagle's algorithm hold anything back.
		_ = setOptions(r.fd, option{unix.IPPROTO_TCP, unix.TCP_NODELAY, 1})
		r.sayGoodbye()
	}
	r.mark(errDestroyed)
}

// sayGoodbye needs r.mu, as does all below.
func (r *Record) sayGoodbye() {
	_ = send(r.fd, disconnectWord) // fails only if the peer is gone already
	r.saidGoodbye = true
}

func (r *Record) takeDisconnect() {
	switch {
	case bytes.HasPrefix(r.in, disconnectWord):
		r.sayGoodbye()
		r.peerGone(nil)
	case !bytes.HasPrefix(disconnectWord, r.in):
		r.strayBytes()
	case r.timer.queue == nil:
		r.p.mu.Lock()
		r.p.startTimer(r, &r.p.wordTimers)
		r.p.mu.Unlock()
	}
}

// strayBytes follows uDAPL, which takes any byte for a disconnect and answers.
func (r *Record) strayBytes() {
	r.sayGoodbye()
	r.peerGone(protocolErrorf("bytes %x on a connected socket", r.in[:min(len(r.in), 16)]))
}

func (r *Record) peerGone(cause error) {
	if cause != nil {
		r.disconnectErr = fmt.Errorf("cr: connection with %v: %w", r.remote, cause)
	}
	r.disconnected, r.in = true, nil
	r.closeSocket()
	r.setState(StateDisconnected)
}
