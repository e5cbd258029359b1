package ud_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

func TestPeersOfAHandshakeExchangeDatagramsOfEverySize(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), m.NewHost(t)
		for _, mode := range []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitPoll, uverbs.WaitSleep} {
			cfg := &ud.Config{Wait: mode, RecvDepth: 2}
			a, b := newUD(t, h, cfg), newUD(t, h, cfg)
			peer, _ := h.Introduce(t, a, b)
			wantExchange(t, ctx, a, b, peer.Addr)
			for _, size := range []int{0, 1, 256, 257, a.MaxPayload()} {
				p := payload(size, size)
				require.NoError(t, a.SendTo(ctx, p, peer.Addr))
				clear(p)
				wantDatagram(t, ctx, b, payload(size, size))
			}
			assert.Equal(t, 1, a.Stats().Peers, "the handshake's record alone")
		}
	})
}

func TestOneEndpointAnswersManyPeersAtOnce(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		const clients, rounds = 8, 15
		ctx, h := cmtest.Context(t), m.NewHost(t)
		// Fewer records and send slots than there are peers and repliers.
		server := newUD(t, h, &ud.Config{SendDepth: 2, MaxPeers: 5})
		var repliers, callers []func() (int, error)
		for range 4 {
			repliers = append(repliers, echo(ctx, server))
		}
		for id := range clients {
			u, to := newUD(t, h, &ud.Config{RecvDepth: 1}), server.LocalAddr()
			if id%2 == 0 { // the others are strangers
				peer, _ := h.Introduce(t, u, server)
				to = peer.Addr
			}
			callers = append(callers, cmtest.Go(func() (round int, err error) {
				for p := make([]byte, 1024); round < rounds; round++ {
					want := payload(id, 1+round*60)
					sendErr := u.SendTo(ctx, want, to)
					if n, _, err := u.RecvFrom(ctx, p); sendErr != nil || err != nil || !bytes.Equal(p[:n], want) {
						return round, fmt.Errorf("client %d got a wrong reply: %v, %v", id, sendErr, err)
					}
				}
				return round, nil
			}))
		}
		for _, wait := range callers {
			require.NoError(t, errOf(wait()))
		}
		assert.LessOrEqual(t, server.Stats().Peers, 5)
		assert.GreaterOrEqual(t, server.Stats().Evicted, uint64(clients-5))
		require.NoError(t, server.Close())
		for _, wait := range repliers {
			require.ErrorIs(t, errOf(wait()), net.ErrClosed)
		}
	})
}

func TestManySendersShareOneSendSlot(t *testing.T) {
	device.Logic(t)
	const senders = 30
	ctx, h := oneHost(t)
	a, b := newUD(t, h, &ud.Config{SendDepth: 1}), newUD(t, h, nil)
	var waits []func() (int, error)
	for id := range senders {
		waits = append(waits, cmtest.Go(func() (int, error) { return id, a.SendToImm(ctx, payload(id, 500), b.LocalAddr(), uint32(id)) }))
	}
	var seen [senders]bool
	for _, wait := range waits {
		p := make([]byte, 500)
		m, err := b.RecvMessage(ctx, p)
		require.NoError(t, errors.Join(err, errOf(wait())))
		require.False(t, seen[m.Imm], "datagram %d is repeated", m.Imm)
		require.Equal(t, payload(int(m.Imm), 500), p)
		seen[m.Imm] = true
	}
	assert.Equal(t, 1, h.Stats().Objects.AHs, "for one address")
}

func TestEverySenderCanBeRepliedToOnEveryKindOfGID(t *testing.T) {
	ctx, h := oneHost(t)
	device.RequireIsolated(t) // a real host may have no IPv6
	a, b := newUD(t, h, nil), newUD(t, h, nil)
	for _, ip := range []netip.Addr{h.Link.Addr, h.Link.Addr6, h.Link.LinkLocal} {
		assert.Equal(t, at(a, ip), wantExchange(t, ctx, a, b, at(b, ip)))
	}
}

func TestImmediateDataTravelsWithADatagram(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := newUD(t, h, nil), newUD(t, h, nil)
	require.NoError(t, a.SendToImm(ctx, []byte("one"), b.LocalAddr(), 0x01020304))
	require.NoError(t, a.SendToImm(ctx, nil, b.LocalAddr(), 0))
	require.NoError(t, a.SendTo(ctx, []byte("x"), b.LocalAddr()))
	for _, want := range []ud.Message{{Len: 3, Imm: 0x01020304, HasImm: true}, {HasImm: true}, {Len: 1}} {
		got, err := b.RecvMessage(ctx, make([]byte, 8))
		require.NoError(t, err)
		want.From = a.LocalAddr()
		assert.Equal(t, want, got)
	}
}

func TestAnEndpointTakesOnlyItsOwnQKey(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := newUD(t, h, &ud.Config{QKey: 0x11}), newUD(t, h, &ud.Config{QKey: 0x22})
	require.NoError(t, a.SendTo(ctx, []byte("wrong key"), b.LocalAddr().WithQKey(0x11)))
	require.NoError(t, a.SendTo(ctx, []byte("right key"), b.LocalAddr()))
	from := wantDatagram(t, ctx, b, []byte("right key"))
	require.NoError(t, b.SendTo(ctx, []byte("assumed key"), from))
	require.NoError(t, b.SendTo(ctx, []byte("told key"), from.WithQKey(0x11)))
	wantDatagram(t, ctx, a, []byte("told key"))
}

func TestABadSendIsRefusedAndSendsNothing(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := newUD(t, h, &ud.Config{MTU: 256}), newUD(t, h, nil)
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	to := b.LocalAddr()
	cmtest.WantError(t, a.SendTo(ctx, make([]byte, 257), to), ud.ErrTooLarge, "257", "256")
	require.ErrorIs(t, b.SendTo(ctx, make([]byte, b.MaxPayload()+1), to), ud.ErrTooLarge)
	cmtest.WantError(t, a.SendTo(ctx, nil, ud.Addr{}), os.ErrInvalid, "address")
	cmtest.WantError(t, a.SendTo(ctx, nil, to.WithQPN(to.QPN()+1<<24)), os.ErrInvalid, "address")
	require.ErrorIs(t, a.SendTo(cancelled, nil, to), context.Canceled)
	wantExchange(t, ctx, a, b, to)

	// Its own limit does not keep it from receiving more.
	require.NoError(t, b.SendTo(ctx, payload(1, b.MaxPayload()), a.LocalAddr()))
	wantDatagram(t, ctx, a, payload(1, b.MaxPayload()))
}

func TestAShortBufferOrACancelledCallDoesNotBreakReceiving(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := newUD(t, h, nil), newUD(t, h, &ud.Config{RecvDepth: 1})
	require.ErrorIs(t, errOf(b.RecvMessage(briefly(t), nil)), context.DeadlineExceeded)
	require.NoError(t, a.SendTo(ctx, []byte("too long"), b.LocalAddr()))
	p := make([]byte, 3)
	n, from, err := b.RecvFrom(ctx, p)
	cmtest.WantError(t, err, io.ErrShortBuffer, "8 bytes")
	assert.Equal(t, "too", string(p[:n]))
	assert.Equal(t, a.LocalAddr(), from)
	wantExchange(t, ctx, a, b, b.LocalAddr())
	assert.EqualValues(t, 1, b.Stats().Dropped)
	assert.EqualValues(t, 1, h.Stats().DatagramsDropped)
}

func TestAFloodLosesDatagramsButNotTheEndpoint(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := newUD(t, h, nil), newUD(t, h, &ud.Config{RecvDepth: 3})
	for i := range 20 {
		require.NoError(t, a.SendTo(ctx, payload(i, 10), b.LocalAddr()))
	}
	for i := range 3 {
		wantDatagram(t, ctx, b, payload(i, 10))
	}
	// Stragglers of the flood may still take the buffers that this has freed.
	cmtest.Eventually(t, "a later datagram arrives", func() bool {
		require.NoError(t, a.SendToImm(ctx, nil, b.LocalAddr(), 1))
		m, err := b.RecvMessage(ctx, make([]byte, 10))
		require.NoError(t, err)
		return m.HasImm
	})
}

func TestAForgottenPeerLosesItsAHAndKeepsItsAddress(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), m.NewHost(t)
		a, b := newUD(t, h, nil), newUD(t, h, nil)
		peer, _ := h.Introduce(t, a, b)
		h.Introduce(t, a, b)
		ahs := h.Stats().Objects.AHs
		a.Forget(peer.Addr)
		a.Forget(ud.Addr{})
		cmtest.Eventually(t, "both records' AHs are gone", func() bool { return h.Stats().Objects.AHs == ahs-2 })
		wantExchange(t, ctx, a, b, peer.Addr)
	})
}

func TestAPeerThatDoesNotResolveDelaysNoOtherSend(t *testing.T) {
	device.OneKernel(t, "the kernel takes a second over each try")
	device.OnlyRXE(t, "the kernel resolves the neighbour")
	device.CheckLeaks(t)
	link, ctx := rxe.NewLink(t, nil), cmtest.Context(t)
	askForNeighbours(t, link.Link)
	h := cmtest.SCM.NewHostOn(t, link.Link, link.Addr, cmtest.Options{})
	a, b := newUD(t, h, &ud.Config{SendDepth: 1}), newUD(t, h, nil)
	silent := at(b, link.Addr.Next())

	// The kernel takes a second over each try, so one is pending for nearly all the time.
	var failures atomic.Int32
	trying, stop := context.WithCancel(ctx)
	defer stop()
	tried := cmtest.Go(func() (last error, err error) {
		for {
			if err = a.SendTo(trying, nil, silent); err == nil || errors.Is(err, context.Canceled) {
				return last, err
			}
			last = err
			failures.Add(1)
		}
	})
	cmtest.Eventually(t, "a new peer is reached while one try is pending", func() bool {
		a.Forget(b.LocalAddr())
		before, pending := failures.Load(), a.Stats().Peers == 1
		wantExchange(t, ctx, a, b, b.LocalAddr())
		return pending && failures.Load() == before && a.Stats().Peers == 2
	})
	cmtest.Eventually(t, "a try has failed", func() bool { return failures.Load() > 0 })
	stop()
	failure, err := tried()
	require.ErrorIs(t, err, context.Canceled)
	cmtest.WantError(t, failure, syscall.ETIMEDOUT, silent.String(), "does not answer")
}

func TestSendToAndRecvFromAllocateNothing(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := newUD(t, h, nil), newUD(t, h, nil)
	echo(ctx, b)
	for _, size := range []int{64, a.MaxPayload()} {
		p := make([]byte, size)
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			require.NoError(t, a.SendTo(ctx, p, b.LocalAddr()))
			_, _, err := a.RecvFrom(ctx, p)
			require.NoError(t, err)
		}), "allocations in a round trip of %d bytes", size)
	}
}

func TestAdoptNeedsARecord(t *testing.T) {
	device.Logic(t)
	_, h := oneHost(t)
	cmtest.WantError(t, errOf(newUD(t, h, nil).Adopt(nil, ud.Peer{}, uverbs.Path{}, nil)), os.ErrInvalid, "record")
}

func TestAbortFailsEveryCallWithItsCause(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	for cause, text := range map[error]string{nil: "aborted", io.ErrNoProgress: io.ErrNoProgress.Error()} {
		u := newUD(t, h, nil)
		blocked := cmtest.Go(func() (ud.Message, error) { return u.RecvMessage(ctx, nil) })
		u.Abort(cause)
		cmtest.WantError(t, errOf(blocked()), ud.ErrAborted, text)
		require.ErrorIs(t, u.SendTo(ctx, nil, u.LocalAddr()), cmp.Or(cause, ud.ErrAborted))
	}
}

func TestABadConfigNamesItsField(t *testing.T) {
	device.Logic(t)
	_, h := oneHost(t)
	for word, cfg := range map[string]*ud.Config{
		"RecvDepth": {RecvDepth: -1}, "SendDepth": {SendDepth: 1 << 30}, "MaxPeers": {MaxPeers: -1},
		"MTU": {MTU: 1500}, "QKey": {QKey: 1 << 31}, "Wait": {Wait: uverbs.WaitSolicited},
	} {
		cmtest.WantError(t, errOf(h.NewUD(cfg)), os.ErrInvalid, word)
	}
	cmtest.WantError(t, errOf(ud.New(ud.Host{}, nil)), os.ErrInvalid, "PD")
	newUD(t, h, nil)
	assert.LessOrEqual(t, h.Stats().Objects.PinnedBytes, int64(600<<10), "with the defaults")
}
