package cr

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
)

func TestStatesHaveUDAPLsNames(t *testing.T) {
	got := fmt.Sprint(StateRepPending, StateConnected, StateDestroy, State(0), StateDestroy+1)
	if want := "SCM_REP_PENDING SCM_CONNECTED SCM_DESTROY State(0) State(10)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// walk drives one real record with random calls and peer behaviour, beside a
// model of what the documentation promises.
type walk struct {
	t        *testing.T
	rng      *rand.Rand
	r        *Record
	peer     rawPeer
	typ      QPType
	accepted <-chan error // a blocked Accept
	cancel   func()       // ends its context
	gone     <-chan error
	released atomic.Int32

	state       State
	cause       error // what Err must wrap
	established bool
	attached    int32
	sent        []byte  // what the peer has yet to read
	disconnects []error // what OnDisconnect must be told
	peerClosed  bool
}

func (w *walk) handshaking() bool { return w.state < StateConnected }
func (w *walk) hasSocket() bool   { return w.handshaking() || w.state == StateConnected && w.typ == RC }

func (w *walk) destroyed(cause error) {
	if w.state != StateDestroy {
		w.state, w.cause = StateDestroy, cause
	}
}

func (w *walk) peerEnded(inHandshake, whenConnected error) {
	if w.handshaking() {
		w.destroyed(inHandshake)
	} else if w.hasSocket() {
		w.state, w.disconnects = StateDisconnected, append(w.disconnects, whenConnected)
	}
}

// allowed checks the result of a call that only state s permits.
func (w *walk) allowed(s State, err error) bool {
	if (err == nil) != (w.state == s) || w.cause != nil && !errors.Is(err, w.cause) {
		w.t.Fatalf("a call for %v in %v gave %v", s, w.state, err)
	}
	return err == nil
}

func (w *walk) accept() {
	reply := message(w.typ, 2, "")
	if w.state != StateAcceptingData {
		w.allowed(StateAcceptingData, w.r.Accept(bounded(w.t), reply))
		return
	}
	ctx, cancel := context.WithCancel(bounded(w.t))
	w.accepted, w.cancel = inBackground(func() error { return w.r.Accept(ctx, reply) }), cancel
	w.peer.read(headerSize)
	w.state = StateAccepted
}

func (w *walk) confirm() {
	if w.allowed(StateRTUPending, w.r.Confirm()) {
		w.state, w.established, w.sent = StateConnected, true, append(w.sent, readyWord...)
	}
}

func (w *walk) reject() {
	if w.allowed(StateAcceptingData, w.r.Reject(nil)) {
		w.sent = patched(wire(w.t, dcm.OpRequest, message(w.typ, 1, "")), 3, 3)
		w.destroyed(net.ErrClosed)
	}
}

func (w *walk) attach() {
	err := w.r.Attach(func() { w.released.Add(1) })
	if require.ErrorIs(w.t, err, w.cause); err == nil {
		w.attached++
	}
}

func (w *walk) cancelAccept() {
	if w.state == StateAccepted {
		w.cancel()
		w.destroyed(context.Canceled)
	}
}

func (w *walk) destroy() {
	w.r.Destroy()
	w.destroyed(net.ErrClosed)
}

func (w *walk) expectDisconnectWord() {
	if w.state == StateConnected && w.hasSocket() {
		w.sent = append(w.sent, disconnectWord...)
	}
}

func (w *walk) disconnect() {
	w.r.Disconnect()
	w.expectDisconnectWord()
	w.destroyed(net.ErrClosed)
}

func (w *walk) timeOut() {
	fireTimer(w.r)
	if w.handshaking() {
		w.destroyed(os.ErrDeadlineExceeded)
	}
}

func (w *walk) peerConfirms() {
	if w.state == StateAccepted {
		cut := w.rng.IntN(len(readyWord))
		w.peer.write(readyWord[:cut])
		w.peer.write(readyWord[cut:])
		w.state, w.established = StateConnected, true
	}
}

func (w *walk) peerSends(b []byte, inHandshake, whenConnected error) {
	if w.hasSocket() {
		w.peer.write(b)
		w.expectDisconnectWord()
		w.peerEnded(inHandshake, whenConnected)
	}
}

func (w *walk) peerDisconnects() { w.peerSends(disconnectWord, record.ErrPeerLeft, nil) }

func (w *walk) peerBabbles() {
	cause := ErrProtocol
	if w.state == StateRTUPending {
		cause = record.ErrPeerLeft
	}
	w.peerSends([]byte("junk"), cause, ErrProtocol)
}

func (w *walk) peerDies() {
	[]func(){w.peer.hangUp, w.peer.reset}[w.rng.IntN(2)]()
	w.peerClosed = true
	w.peerEnded(record.ErrPeerLeft, errPeerCrashed)
}

// compare waits for the record to catch up with the model.
func (w *walk) compare() {
	t, counts := w.t, map[State]int{w.state: 1}
	eventually(t, "the record reaches "+w.state.String(), func() bool { return w.r.State() >= w.state })
	require.ErrorIs(t, w.r.Err(), w.cause)
	if w.accepted != nil && w.state != StateAccepted {
		require.ErrorIs(t, receive(t, w.accepted), w.cause)
		w.accepted = nil
	}
	for _, want := range w.disconnects {
		require.ErrorIs(t, receive(t, w.gone), want)
	}
	w.disconnects = nil
	var released int32
	if w.state == StateDestroy {
		receive(t, w.r.Reaped())
		counts, released = nil, w.attached
	}
	if got := w.r.conn().p.Stats().Records; !maps.Equal(got, counts) || w.released.Load() != released || len(w.gone) != 0 {
		t.Fatalf("in %v: counts %v, %d of %d released, %d extra disconnects", w.state, got, w.released.Load(), w.attached, len(w.gone))
	}
}

// A failure is replayed with -run 'TestRecordFollowsItsModel/seed=N$'.
func TestRecordFollowsItsModel(t *testing.T) {
	for seed := range uint64(400) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			p, l := newListener(t, Config{})
			w := &walk{t: t, rng: rand.New(rand.NewPCG(seed, 0)), typ: []QPType{RC, RC, UD}[seed%3]}
			if seed%2 == 0 {
				w.peer, w.r = requestRaw(t, l, w.typ)
				w.state = StateAcceptingData
			} else {
				peer, _, result := dialRaw(bounded(t), t, p, message(w.typ, 1, ""))
				for part := range slices.Chunk(wire(t, dcm.OpReply, message(w.typ, 2, "")), 1+w.rng.IntN(headerSize)) {
					peer.write(part)
				}
				d := receive(t, result)
				require.NoError(t, d.err)
				w.peer, w.r, w.state = peer, d.r, StateRTUPending
			}
			w.gone = watchDisconnect(w.r)

			onward := []func(){w.accept, w.confirm, w.peerConfirms, w.attach}
			ending := []func(){w.reject, w.cancelAccept, w.destroy, w.disconnect, w.timeOut, w.peerDisconnects, w.peerBabbles, w.peerDies}
			for range 24 {
				moves := onward
				if w.rng.IntN(5) == 0 {
					moves = ending
				}
				moves[w.rng.IntN(len(moves))]()
				w.compare()
			}
			w.destroy()
			w.compare()
			if !w.peerClosed {
				w.peer.expectClose(w.sent)
			}
			if s := p.Stats(); s.Reaped != 1 || (s.HandshakesFailed == 0) != w.established {
				t.Errorf("established %v, but %+v", w.established, s)
			}
		})
	}
}
