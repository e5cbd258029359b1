package rc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

func newGroup(t testing.TB, h *cmtest.Host, cfg *rc.GroupConfig) *rc.Group {
	return newGroupOn(t, h.PD(), cfg)
}

func newGroupOn(t testing.TB, pd *uverbs.PD, cfg *rc.GroupConfig) *rc.Group {
	g, err := rc.NewGroup(pd, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = g.Close() }) // a member may have been left with a send in flight
	return g
}

// in is the configuration of a member, whose Close does not wait for a stalled peer.
func in(g *rc.Group) *rc.Config { return &rc.Config{Group: g, Linger: -1} }

func nextEvent(t testing.TB, ctx context.Context, g *rc.Group, kind rc.EventType, of *rc.Endpoint) rc.Event {
	t.Helper()
	var events [1]rc.Event
	require.NoError(t, errOf(g.Wait(ctx, events[:])))
	require.Equal(t, kind, events[0].Type, events[0].Err)
	require.True(t, of == events[0].Endpoint, "the event is another endpoint's")
	return events[0]
}

func wantNoEvent(t *testing.T, g *rc.Group) {
	t.Helper()
	require.ErrorIs(t, errOf(g.Wait(briefly(t), make([]rc.Event, 1))), context.DeadlineExceeded)
}

// serveEchoes echoes every message of g's members until stop is called.
func serveEchoes(t testing.TB, ctx context.Context, g *rc.Group) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	served := start(func() error {
		for events := make([]rc.Event, 64); ; {
			n, err := g.Wait(ctx, events)
			for _, event := range events[:n] {
				if event.Type == rc.EventMessage && err == nil {
					err = event.Endpoint.Send(ctx, event.Data)
				}
			}
			if err != nil {
				return err
			}
		}
	})
	return func() {
		cancel()
		require.ErrorIs(t, served(), context.Canceled)
	}
}

func roundTrips(ctx context.Context, e *rc.Endpoint, seed, count int) error {
	for i, got := 0, make([]byte, 4096); i < count; i++ {
		p := noise(seed+i, 4096>>(i%8))
		if err := e.Send(ctx, p); err != nil {
			return err
		}
		if n, err := e.Recv(ctx, got); err != nil || string(got[:n]) != string(p) {
			return errors.Join(fmt.Errorf("echo %d is wrong", i), err)
		}
	}
	return nil
}

func TestOneGoroutineServesAGroupUnderEveryManager(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), m.NewHost(t)
		servers, clients := newGroup(t, h, nil), newGroup(t, h, nil)
		var near, far []*rc.Endpoint
		for _, cfg := range []*rc.Config{nil, {Group: clients}, {Group: clients}, {Group: clients}} {
			a, b := h.Pair(t, cfg, &rc.Config{Group: servers})
			near, far = append(near, a), append(far, b)
		}
		stop := serveEchoes(t, ctx, servers)
		require.NoError(t, together(len(near), func(i int) error { return roundTrips(ctx, near[i], 100*i, 10) }))
		stop()
		assert.EqualValues(t, 10, far[1].Stats().MessagesReceived)
		assert.Equal(t, near[1].Stats().BytesSent, far[1].Stats().BytesReceived)

		for i, a := range near[:2] {
			require.NoError(t, errors.Join(a.SendImm(ctx, []byte("last"), 7), a.Close()))
			last := nextEvent(t, ctx, servers, rc.EventMessage, far[i])
			assert.Equal(t, "last", string(last.Data))
			assert.Equal(t, rc.Message{Len: 4, Imm: 7, HasImm: true}, last.Message)
			assert.Equal(t, rc.ErrPeerClosed, nextEvent(t, ctx, servers, rc.EventEnd, far[i]).Err)
		}
		wantNoEvent(t, servers)
		wantNoEvent(t, clients)
	})
}

func TestTheBlockingCallsWorkOnMembers(t *testing.T) {
	ctx, h := oneHost(t)
	g := newGroup(t, h, &rc.GroupConfig{RecvBuffers: 16, SendBuffers: 2, SendDepth: 3})
	var pairs [][2]*rc.Endpoint
	for range 4 {
		a, b := h.Pair(t, &rc.Config{Group: g}, &rc.Config{Group: g})
		pairs = append(pairs, [2]*rc.Endpoint{a, b})
	}
	counter, err := rc.Share(h.PD(), make([]byte, 8), anyAccess)
	require.NoError(t, err)
	defer func() { assert.NoError(t, counter.Revoke()) }()
	require.NoError(t, together(2*len(pairs), func(i int) error {
		e := pairs[i/2][i%2]
		if i%2 == 1 {
			return echoMessages(ctx, e)
		}
		add := func(int) error { return errOf(e.FetchAdd(ctx, counter.Remote(), 0, 1)) }
		return errors.Join(roundTrips(ctx, e, 100*i, 20), together(5, add), e.Close())
	}))

	a, b := h.Pair(t, in(g), in(g))
	sum, err := a.FetchAdd(ctx, counter.Remote(), 0, 0)
	require.NoError(t, err)
	assert.EqualValues(t, 20, sum)
	// The batch is longer than the group's SendDepth, and than the pool.
	require.NoError(t, postAndWait(ctx, a, make([]rc.Op, 40)...))
	require.NoError(t, a.WriteImm(ctx, register(t, a, make([]byte, 8)), counter.Remote(), 0, 9))
	require.NoError(t, errors.Join(a.Send(ctx, []byte("long")), a.Flush(ctx), a.Close()))
	for range 40 {
		wantMessage(t, ctx, b, nil)
	}
	written, err := b.RecvMessage(ctx, nil)
	require.NoError(t, err)
	assert.Equal(t, rc.Message{Imm: 9, HasImm: true, IsWrite: true, Written: 8}, written)
	assert.ErrorIs(t, errOf(b.Recv(ctx, make([]byte, 3))), io.ErrShortBuffer)
	wantMessage(t, ctx, b, []byte("long"))
	assert.Equal(t, io.EOF, errOf(b.Recv(ctx, nil)))
}

func TestOneBlockedCallPollsForAllAndHandsThatOn(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	g := newGroup(t, h, nil)
	var senders []*rc.Endpoint
	var received []func() error
	for i := range 6 {
		a, b := h.Pair(t, nil, in(g))
		senders, received = append(senders, a), append(received, start(func() error { return errOf(b.Recv(ctx, nil)) }))
		cmtest.Eventually(t, "one call sleeps on the CQ, and the others apart", func() bool {
			apart, onCQ := g.Parked()
			return apart == i && onCQ == 1
		})
	}
	waited := start(func() error { return errOf(g.Wait(ctx, make([]rc.Event, 1))) })
	cmtest.Eventually(t, "Wait is blocked", func() bool { apart, _ := g.Parked(); return apart == 6 })
	assert.ErrorIs(t, errOf(g.Wait(ctx, make([]rc.Event, 1))), os.ErrInvalid)
	// A blocked Recv gets its message before Wait does.
	for _, i := range []int{3, 0, 1, 5, 2, 4} {
		require.NoError(t, errors.Join(senders[i].Send(ctx, nil), received[i]()))
	}
	require.NoError(t, g.Close())
	assert.ErrorIs(t, waited(), net.ErrClosed)
}

func TestEachTaggedOperationHasItsOwnResult(t *testing.T) {
	ctx, h := oneHost(t)
	g := newGroup(t, h, nil)
	a, b := h.Pair(t, in(g), nil)
	other, otherPeer := h.Pair(t, in(g), in(g))
	source := noise(1, 2000)
	remote, buf := share(t, b, source, rc.RemoteRead), register(t, a, make([]byte, 2000))
	good := rc.ReadOp(buf, remote, 0)
	assert.ErrorIs(t, errOf(b.Post(ctx, rc.Op{}.WithTag(1))), os.ErrInvalid)

	require.NoError(t, errOf(a.Post(ctx, good, good.WithTag(0), good)))
	done := nextEvent(t, ctx, g, rc.EventOperation, a)
	assert.NoError(t, done.Err)
	wantBytes(t, buf.Bytes(), source)

	bad := rc.ReadOp(buf, forge(t, remote.Addr(), remote.Key()+1, 2000), 0)
	require.NoError(t, errOf(a.Post(ctx, rc.Op{}.WithTag(1), bad.WithTag(2), good.WithTag(3))))
	for i, want := range []error{nil, uverbs.StatusRemoteAccess, uverbs.StatusFlushed} {
		event := nextEvent(t, ctx, g, rc.EventOperation, a)
		assert.EqualValues(t, i+1, event.Tag)
		assert.ErrorIs(t, event.Err, want)
		assert.Equal(t, i == 1, errors.Is(event.Err, uverbs.StatusRemoteAccess))
	}
	assert.ErrorIs(t, nextEvent(t, ctx, g, rc.EventEnd, a).Err, uverbs.StatusRemoteAccess)
	wantNoEvent(t, g)
	require.NoError(t, a.Close())
	wantAlive(t, ctx, other, otherPeer)
}

func TestAnEventTellsOfRoomAfterAPostThatDidNotFit(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	g := newGroup(t, h, nil)
	a, b := h.Pair(t, &rc.Config{Group: g, SendDepth: 1, Linger: -1}, &rc.Config{RecvDepth: 1})
	resume := holdUp(t, ctx, a, b)
	sent, err := a.TrySend(nil)
	require.NoError(t, err)
	require.False(t, sent)
	wantNoEvent(t, g)
	resume()
	nextEvent(t, ctx, g, rc.EventRoom, a)
	wantNoEvent(t, g)

	n, _, err := a.TryPost(rc.Op{}, rc.Op{})
	require.Equal(t, 1, n, err)
	nextEvent(t, ctx, g, rc.EventRoom, a)
	require.NoError(t, errOf(a.Post(ctx, rc.Op{}.WithTag(5))))
	a.Abort(nil)
	givenUp := nextEvent(t, ctx, g, rc.EventOperation, a)
	assert.ErrorIs(t, givenUp.Err, uverbs.StatusFlushed)
	assert.ErrorIs(t, givenUp.Err, rc.ErrAborted)
}

func TestMembersTakeTurnsInABatchAndAClosedOneHasNoEvents(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	g := newGroup(t, h, nil)
	var members []*rc.Endpoint
	for _, count := range []int{10, 2, 5} {
		a, b := h.Pair(t, nil, in(g))
		require.NoError(t, postAndWait(ctx, a, make([]rc.Op, count)...))
		members = append(members, b)
	}
	cmtest.Eventually(t, "all have arrived", func() bool { return g.Posted() == 511-17 })
	require.NoError(t, members[2].Close())
	events := make([]rc.Event, 20)
	n, err := g.Wait(ctx, events)
	require.Equal(t, 12, n, err)
	for i, event := range events[:n] {
		assert.Equal(t, i == 1 || i == 3, event.Endpoint == members[1], "event %d", i)
	}
	wantNoEvent(t, g)
	assert.Equal(t, 511, g.Posted())
}

func TestEventsAllocateNothing(t *testing.T) {
	ctx, h := oneHost(t)
	g := newGroup(t, h, &rc.GroupConfig{Wait: uverbs.WaitSleep})
	a, b := h.Pair(t, in(g), in(g))
	read := rc.ReadOp(register(t, a, make([]byte, 64)), share(t, b, make([]byte, 64), rc.RemoteRead), 0).WithTag(1)
	p, events := make([]byte, 2000), make([]rc.Event, 8)
	wantNoAllocs(t, "a message and an operation by Wait", func() error {
		_, _, err := a.TryPost(read)
		err = errors.Join(err, errOf(b.TrySend(p)))
		for n, got := 0, 0; got < 2 && err == nil; got += n {
			n, err = g.Wait(ctx, events)
		}
		return err
	})
	echoed := start(func() error { return echoMessages(ctx, b) })
	wantNoAllocs(t, "Send and Recv on members", func() error { return errors.Join(a.Send(ctx, p), errOf(a.Recv(ctx, p))) })
	require.NoError(t, errors.Join(a.Flush(ctx), a.Close(), echoed()))
}

func TestAGroupRefusesWhatItCannotDo(t *testing.T) {
	device.Logic(t)
	dev := openBare(t)
	for field, cfg := range map[string]rc.GroupConfig{
		"MaxMessage": {MaxMessage: -1}, "RecvBuffers": {RecvBuffers: 15}, "SendBuffers": {SendBuffers: -1}, "MaxUnread": {MaxUnread: -1},
		"MaxMembers": {MaxMembers: 1 << 30}, "SendDepth": {SendDepth: -1}, "Wait": {Wait: 9}, "too much to pin": {MaxMessage: 1 << 30},
		"RecvBuffers + MaxMembers + SendDepth": {MaxMembers: dev.pd.Device().Attr().MaxCQSize},
	} {
		cmtest.WantError(t, errOf(rc.NewGroup(dev.pd, &cfg)), os.ErrInvalid, field)
	}
	assert.ErrorIs(t, errOf(rc.NewGroup(nil, nil)), os.ErrInvalid)

	g := newGroupOn(t, dev.pd, &rc.GroupConfig{MaxMembers: 1, MaxMessage: 100})
	for word, cfg := range map[string]rc.Config{
		"PrivatePD": {Group: g, PrivatePD: true}, "UserReceives": {Group: g, UserReceives: true}, "MaxMessage": {Group: g, MaxMessage: 101},
	} {
		cmtest.WantError(t, errOf(rc.Prepare(dev.pd, 1, &cfg)), os.ErrInvalid, word)
	}
	cmtest.WantError(t, errOf(rc.Prepare(openBareOn(t, device.Require(t)).pd, 1, in(g))), os.ErrInvalid, "another PD")
	assert.ErrorIs(t, errOf(g.Wait(t.Context(), nil)), os.ErrInvalid)
	only := dev.prepare(t, in(g))
	cmtest.WantError(t, errOf(rc.Prepare(dev.pd, 1, in(g))), syscall.ENOSPC, "MaxMembers")
	require.NoError(t, only.Close())

	unconnected := dev.prepare(t, in(g))
	require.NoError(t, errors.Join(g.Close(), g.Close()))
	assert.ErrorIs(t, errOf(unconnected.Connect(dev.peer(unconnected))), net.ErrClosed)
	assert.ErrorIs(t, errOf(rc.Prepare(dev.pd, 1, in(g))), net.ErrClosed)
	assert.ErrorIs(t, errOf(g.Wait(t.Context(), make([]rc.Event, 1))), net.ErrClosed)
}

func TestClosingAGroupClosesItsMembersAlsoWhileOthersJoin(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	g := newGroup(t, h, nil)
	a, b := h.Pair(t, &rc.Config{Group: g}, nil)
	register(t, a, make([]byte, 8))
	blocked := start(func() error { return errOf(a.Recv(ctx, nil)) })
	require.NoError(t, a.Send(ctx, []byte("sent")))
	joined := start(func() (err error) {
		for err == nil {
			_, err = rc.Prepare(h.PD(), 1, in(g))
		}
		return err
	})
	require.NoError(t, g.Close())
	assert.ErrorIs(t, blocked(), net.ErrClosed)
	assert.ErrorIs(t, joined(), net.ErrClosed)
	wantMessage(t, ctx, b, []byte("sent"))
	assert.Equal(t, io.EOF, errOf(b.Recv(ctx, nil)))
}

func TestAFailedDeviceEndsEveryMemberAndWait(t *testing.T) {
	link := device.OnlyModel(t, "soft-RoCE has no fatal error")
	dev, ctx := openBare(t), cmtest.Context(t)
	t.Cleanup(func() { require.NoError(t, model.Restore(link.Name)) })
	g := newGroupOn(t, dev.pd, nil)
	a, b := dev.couple(t, in(g), in(g))
	const others = 260 // whose ends would outlast the test if each waited for an event
	for range others {
		dev.couple(t, in(g), in(g))
	}
	blocked := start(func() error {
		return together(2, func(i int) error { return errOf([]*rc.Endpoint{a, b}[i].Recv(ctx, nil)) })
	})
	require.NoError(t, model.Fatal(link.Name))
	var ends int
	var err error
	for n, events := 0, make([]rc.Event, 1); err == nil; ends += n {
		n, err = g.Wait(ctx, events)
	}
	assert.ErrorIs(t, err, syscall.EIO)
	assert.Equal(t, 2+2*others, ends)
	assert.Error(t, blocked())
	require.NoError(t, g.Close())
	assert.NoError(t, ctx.Err())
}

// couple connects two endpoints with no handshake. The caller or their groups close them.
func (b bare) couple(t testing.TB, one, other *rc.Config) (x, y *rc.Endpoint) {
	p, q := b.prepare(t, one), b.prepare(t, other)
	toP, toQ := b.peer(p), b.peer(q)
	x, errX := p.Connect(toQ)
	y, errY := q.Connect(toP)
	require.NoError(t, errors.Join(errX, errY))
	return x, y
}
