package cr

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
)

func TestListenerAgainstCapturedDialer(t *testing.T) {
	x := captures(t)[0]
	_, l := newListener(t, Config{})
	peer := rawDial(t, l.Addr())
	peer.drip(x[0])
	r, ctx := next(t, l), bounded(t)
	require.Equal(t, captured(RC, 0x18, 4, "hello"), r.Peer())
	gone := watchDisconnect(r)
	accepted := inBackground(func() error { return r.Accept(ctx, captured(RC, 0x16, 4, "welcome")) })
	port := l.Addr().Port()
	require.Equal(t, patched(x[1], 66, byte(port>>8), byte(port), 127, 0, 0, 1), peer.read(len(x[1])))
	peer.drip(x[2])
	require.NoError(t, receive(t, accepted))
	peer.drip(x[3])
	require.NoError(t, receive(t, gone))
	peer.expectClose(x[4])
}

func TestMessagesRunTogether(t *testing.T) {
	p, l := newListener(t, Config{})
	peer := rawDial(t, l.Addr())
	peer.write(wire(t, dcm.OpRequest, message(RC, 1, "hello")), readyWord, disconnectWord)
	r := next(t, l)
	require.NoError(t, r.Accept(bounded(t), message(RC, 2, "")))
	require.NoError(t, receive(t, watchDisconnect(r)))

	// The poller finds confirmation, disconnect and reset all at once.
	peer, r, accepted := acceptRaw(bounded(t), t, l)
	resume := stall(t, p)
	peer.write(readyWord, disconnectWord)
	peer.reset()
	resume()
	require.NoError(t, receive(t, accepted))
	require.NoError(t, receive(t, watchDisconnect(r)))
}

func TestMalformedRequestsAreDroppedAtOnce(t *testing.T) {
	for name, request := range malformed(wire(t, dcm.OpRequest, message(RC, 1, ""))) {
		t.Run(name, func(t *testing.T) {
			p, l := newListener(t, Config{})
			peer := rawDial(t, l.Addr())
			peer.write(request)
			peer.expectClose(nil)
			awaitEmpty(t, p)
			_, a := connectPair(t, p, l, l.Addr(), RC)
			require.Equal(t, message(RC, 1, "hello"), a.Peer())
			if n := p.Stats().HandshakesFailed; n != 1 {
				t.Errorf("%d handshakes failed, want 1", n)
			}
		})
	}
}

func TestDialerThatDiesAtEachStep(t *testing.T) {
	request := wire(t, dcm.OpRequest, message(RC, 9, "dead"))
	for _, die := range []func(rawPeer){rawPeer.hangUp, rawPeer.reset} {
		p, l := newListener(t, Config{})
		for i, sent := range []int{0, 1, 20, headerSize, len(request)} {
			peer := rawDial(t, l.Addr())
			peer.write(request[:sent])
			eventually(t, "it is accepted", func() bool { return len(p.Stats().Records) == 1 })
			die(peer)
			eventually(t, "it is reaped", func() bool { return p.Stats().Reaped == uint64(i+1) })
		}

		peer, r := requestRaw(t, l, RC)
		if r.Peer().QPN != 1 {
			t.Fatal("Next returned a request whose dialer had gone")
		}
		die(peer)
		receive(t, r.Reaped())
		require.ErrorIs(t, r.Err(), record.ErrPeerLeft)
		require.ErrorIs(t, r.Accept(bounded(t), message(RC, 2, "")), record.ErrPeerLeft)
		require.ErrorIs(t, r.Reject(nil), record.ErrPeerLeft)

		for _, sent := range [][]byte{nil, readyWord[:3], disconnectWord} {
			peer, _, accepted := acceptRaw(bounded(t), t, l)
			peer.write(sent)
			die(peer)
			require.ErrorIs(t, receive(t, accepted), record.ErrPeerLeft)
		}
		awaitEmpty(t, p)
	}
}

func TestFailedAcceptDestroysTheRecord(t *testing.T) {
	p, l := newListener(t, Config{})
	for cause, reply := range map[string]Message{
		"reply for UD": message(UD, 2, ""),
		"69 bytes":     message(RC, 2, strings.Repeat("x", 69)),
	} {
		peer, r := requestRaw(t, l, RC)
		if err := r.Accept(bounded(t), reply); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want an error about %q, got %v", cause, err)
		}
		peer.expectClose(nil)
	}

	peer, _, accepted := acceptRaw(bounded(t), t, l)
	peer.write([]byte{0, 9, 0, 1})
	require.ErrorIs(t, receive(t, accepted), ErrProtocol)

	ctx, cancel := context.WithCancel(bounded(t))
	peer, _, accepted = acceptRaw(ctx, t, l)
	cancel()
	require.ErrorIs(t, receive(t, accepted), context.Canceled)
	peer.expectClose(nil)

	peer, r := requestRaw(t, l, RC)
	require.ErrorIs(t, r.Accept(ctx, message(RC, 2, "")), context.Canceled)
	peer.expectClose(nil)
	_, err := l.Next(ctx)
	require.ErrorIs(t, err, context.Canceled)
	awaitEmpty(t, p)
}

func TestListenerTimesOutAtEachStep(t *testing.T) {
	request := wire(t, dcm.OpRequest, message(RC, 1, ""))
	p, l := newListener(t, Config{HandshakeTimeout: 100 * time.Millisecond})
	for _, sent := range []int{0, 100, len(request)} {
		peer := rawDial(t, l.Addr())
		peer.write(request[:sent])
		peer.expectClose(nil)
	}
	awaitEmpty(t, p)

	p, l = newListener(t, Config{})
	silent := rawDial(t, l.Addr())
	_, unanswered := requestRaw(t, l, RC)
	_, unconfirmed, accepted := acceptRaw(bounded(t), t, l)
	_, connected := connectRaw(t, l)
	waiting, _ := l.silent.Oldest()
	fireTimer(waiting.public())
	silent.expectClose(nil)
	require.ErrorContains(t, waiting.Err(), fmt.Sprint("no request within ", p.cfg.HandshakeTimeout/2))
	require.NoError(t, unanswered.Err())
	for _, r := range []*Record{unanswered, unconfirmed, connected} {
		fireTimer(r)
	}
	receive(t, unanswered.Reaped())
	require.ErrorIs(t, unanswered.Reject(nil), os.ErrDeadlineExceeded)
	require.ErrorIs(t, receive(t, accepted), os.ErrDeadlineExceeded)
	require.NoError(t, connected.Err())
}

func pending(p *Poller) int {
	s := p.Stats().Records
	return s[StateAccepting] + s[StateAcceptingData]
}

func TestSilentClientsMakeRoomForAGoodOne(t *testing.T) {
	for _, limit := range []int{0, 8} {
		p, l := newListener(t, Config{MaxPending: limit})
		var silent []rawPeer
		for range 1000 {
			silent = append(silent, rawDial(t, l.Addr()))
			if n := pending(p); n > p.cfg.MaxPending {
				t.Fatalf("%d pending with a cap of %d", n, p.cfg.MaxPending)
			}
		}
		// One grace for each queueful would be 125 s, well past patience.
		connectPair(t, p, l, l.Addr(), RC)
		if limit == 0 {
			awaitCount(t, p, StateAccepting, 1000)
			continue
		}
		silent[0].expectClose(nil)
		if n := p.Stats().HandshakesFailed; n != 1001-8 {
			t.Errorf("%d clients were evicted, want %d", n, 1001-8)
		}
	}
}

func TestValidRequestsWaitOutTheCap(t *testing.T) {
	const limit, clients = 4, 40
	p, l := newListener(t, Config{MaxPending: limit})
	resume := stall(t, p) // so that no client is seen while it is still silent
	for i := range clients {
		rawDial(t, l.Addr()).write(wire(t, dcm.OpRequest, message(RC, uint32(i+1), "")))
	}
	resume()
	awaitCount(t, p, StateAcceptingData, limit)
	wantIdle(t)
	if n := pending(p); n != limit {
		t.Fatalf("%d pending with a cap of %d", n, limit)
	}
	seen := map[uint32]bool{}
	for range clients {
		seen[next(t, l).Peer().QPN] = true
	}
	if len(seen) != clients {
		t.Errorf("%d distinct requests, want %d", len(seen), clients)
	}
}

func TestThousandSimultaneousDials(t *testing.T) {
	const dials = 1000
	server, l := newListener(t, Config{})
	client, ctx := newPoller(t, Config{}), bounded(t)
	var wg sync.WaitGroup
	for i := range uint32(dials) {
		wg.Go(func() {
			r, err := dialAndConfirm(ctx, client, l.Addr(), message(RC, i+1, ""))
			if err != nil || r.Peer().QPN != i+1 {
				t.Errorf("dial %d failed or got another's reply: %v", i, err)
			}
		})
		wg.Go(func() {
			r, err := l.Next(ctx)
			if err == nil {
				err = r.Accept(ctx, r.Peer())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	awaitCount(t, server, StateConnected, dials)
	require.NoError(t, client.Close())
	awaitCount(t, server, StateDisconnected, dials)
}

func TestListenerCloseFreesThePortAndKeepsHandedOutRecords(t *testing.T) {
	p, l := newListener(t, Config{})
	_, err := p.Listen(l.Addr())
	require.ErrorIs(t, err, unix.EADDRINUSE)
	_, err = p.Listen(netip.AddrPortFrom(netip.Addr{}, l.Addr().Port()))
	require.ErrorIs(t, err, unix.EADDRINUSE)

	peer, r := requestRaw(t, l, RC)
	silent, queued := rawDial(t, l.Addr()), rawDial(t, l.Addr())
	queued.write(wire(t, dcm.OpRequest, message(RC, 1, "")))
	awaitCount(t, p, StateAcceptingData, 2)
	shared, err := unix.Dup(int(l.socket)) // as a child has it between fork and exec
	require.NoError(t, err)
	defer func() { _ = unix.Close(shared) }()
	require.NoError(t, errors.Join(l.Close(), l.Close()))

	again, err := p.Listen(l.Addr())
	require.NoError(t, err)
	_, err = l.Next(bounded(t))
	require.ErrorIs(t, err, net.ErrClosed)
	silent.expectClose(nil)
	queued.expectClose(nil)
	peer.write(readyWord)
	require.NoError(t, r.Accept(bounded(t), message(RC, 2, "")))
	connectPair(t, p, again, again.Addr(), RC)
}
