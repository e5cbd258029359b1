package rc_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

// flood sends numbered messages until stop, which returns their number and why they ended.
func flood(ctx context.Context, e *rc.Endpoint, size int) (stop func() (uint32, error)) {
	ctx, cancel := context.WithCancel(ctx)
	wait := cmtest.Go(func() (sent uint32, err error) {
		for p := make([]byte, size); ; sent++ {
			binary.BigEndian.PutUint32(p, sent)
			if err := e.Send(ctx, p); err != nil {
				return sent, err
			}
		}
	})
	return func() (uint32, error) {
		cancel()
		return wait()
	}
}

func wantNumbers(t *testing.T, ctx context.Context, e *rc.Endpoint, count uint32) {
	p := make([]byte, 4096)
	for i := range count {
		require.NoError(t, errOf(e.Recv(ctx, p)))
		require.Equal(t, i, binary.BigEndian.Uint32(p))
	}
}

func rnrTimer(t *testing.T, e *rc.Endpoint) uint8 {
	attr, err := e.QueryQP()
	require.NoError(t, err)
	return attr.RNRTimer
}

func TestAMemberThatNobodyReadsIsHeldBackAndLeavesThePoolToTheOthers(t *testing.T) {
	ctx, h := oneHost(t)
	g := newGroup(t, h, &rc.GroupConfig{RecvBuffers: 31})
	flooder, unread := h.Pair(t, nil, in(g))
	client, server := h.Pair(t, nil, in(g))
	echoed := start(func() error { return echoMessages(ctx, server) })
	stop := flood(ctx, flooder, 2000)

	const longest, shortest = 0, 12
	for rnrTimer(t, unread) != longest {
		require.NoError(t, roundTrips(ctx, client, 0, 4))
	}
	require.NoError(t, roundTrips(ctx, client, 0, 50))
	sent, err := stop()
	require.ErrorIs(t, err, context.Canceled)
	assert.Greater(t, sent, uint32(4*31))
	assert.EqualValues(t, shortest, rnrTimer(t, server))

	wantNumbers(t, ctx, unread, sent)
	cmtest.Eventually(t, "the sender is no longer held back", func() bool { return rnrTimer(t, unread) == shortest })
	require.NoError(t, errors.Join(client.Close(), echoed()))
	assert.Equal(t, 31, g.Posted())
}

func TestAFloodDoesNotKeepWaitFromTheOtherMembers(t *testing.T) {
	ctx, h := oneHost(t)
	g := newGroup(t, h, &rc.GroupConfig{RecvBuffers: 31})
	flooder, flooded := h.Pair(t, &rc.Config{SendDepth: 63, Linger: -1}, in(g))
	client, _ := h.Pair(t, nil, in(g))
	stop := flood(ctx, flooder, 4)
	var next uint32
	for events := make([]rc.Event, 4); next < 100; {
		require.NoError(t, errOf(client.TrySend(nil)))
		for answered := false; !answered; time.Sleep(time.Millisecond) { // slower than the flood
			n, err := g.Wait(ctx, events)
			require.NoError(t, err)
			for _, event := range events[:n] {
				if event.Endpoint != flooded {
					answered = true
					continue
				}
				require.Equal(t, next, binary.BigEndian.Uint32(event.Data))
				next++
			}
		}
	}
	require.ErrorIs(t, errOf(stop()), context.Canceled)
	flooder.Abort(nil)
	_ = flooder.Close() // the rest of the flood is lost
}

func TestAMemberBeyondMaxUnreadFailsAloneAndKeepsItsMessages(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	g := newGroup(t, h, &rc.GroupConfig{RecvBuffers: 16, MaxUnread: 100_000})
	flooder, unread := h.Pair(t, nil, in(g))
	a, b := h.Pair(t, in(g), in(g))
	blocked := start(func() error { return errOf(b.Recv(ctx, nil)) })
	stop := flood(ctx, flooder, 4096)
	awaitClosed(t, ctx, unread.Done())
	cmtest.WantError(t, unread.Err(), rc.ErrOverrun, "MaxUnread is 100000")
	awaitClosed(t, ctx, flooder.Done())
	require.Error(t, errOf(stop()))
	_ = flooder.Close() // its Send may not have seen the failure

	received := unread.Stats().MessagesReceived
	assert.LessOrEqual(t, received, uint64(100_000/4096+16))
	wantNumbers(t, ctx, unread, uint32(received))
	assert.ErrorIs(t, errOf(unread.Recv(ctx, nil)), rc.ErrOverrun)
	require.NoError(t, errors.Join(a.Send(ctx, nil), blocked()))
}

func TestPeersThatDoNotReadHoldNoOtherMembersSends(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	g := newGroup(t, h, &rc.GroupConfig{SendBuffers: 2, SendDepth: 4})
	p := make([]byte, 1000)
	for range 2 {
		stuck, peer := h.Pair(t, in(g), &rc.Config{RecvDepth: 1})
		require.NoError(t, postAndWait(ctx, stuck, rc.Op{}))
		sent, err := stuck.TrySend(p)
		require.True(t, sent, err)
		_, _, err = stuck.TryPost(make([]rc.Op, 10)...)
		require.NoError(t, err)
		defer wantMessage(t, ctx, peer, nil)
	}
	client, server := h.Pair(t, in(g), in(g))
	sent, err := client.TrySend(p)
	require.NoError(t, err)
	require.False(t, sent, "a buffer is left")
	nextEvent(t, ctx, g, rc.EventRoom, client)
	echoed := start(func() error { return echoMessages(ctx, server) })
	require.NoError(t, errors.Join(roundTrips(ctx, client, 0, 20), client.Close(), echoed()))
}

func TestMembersThatFailOrCloseGiveEveryBufferBack(t *testing.T) {
	ctx, h := oneHost(t)
	g := newGroup(t, h, &rc.GroupConfig{RecvBuffers: 31, MaxMessage: 64 << 10})
	a, b := h.Pair(t, in(g), in(g))

	sender, member := h.Pair(t, nil, in(g))
	assert.ErrorIs(t, sender.SendFrom(ctx, register(t, sender, make([]byte, 65<<10))), rc.ErrTooLarge)
	cmtest.WantError(t, nextEvent(t, ctx, g, rc.EventEnd, member).Err, rc.ErrTooLarge, "65536")
	require.NoError(t, member.Close())

	// Each is closed under a flood of long messages, so mostly in the middle of one.
	for range cmtest.Rounds(6, 20, 200) {
		sender, member := h.Pair(t, &rc.Config{MaxMessage: 64 << 10, Linger: -1}, in(g))
		stop := flood(ctx, sender, 64<<10)
		for range 3 {
			require.NoError(t, errOf(member.Recv(ctx, make([]byte, 64<<10))))
		}
		require.NoError(t, member.Close())
		require.Error(t, errOf(stop()))
		_ = sender.Close() // the rest of the flood is lost
		wantAlive(t, ctx, a, b)
		cmtest.Eventually(t, "no buffer is lost", func() bool {
			_, overtaken := g.ReplaceLostReceives(time.Millisecond)
			return overtaken == 0 && g.Posted() == 31
		})
		g.ReplaceLostReceives(time.Hour)
	}
	replaced, _ := g.ReplaceLostReceives(time.Hour)
	t.Logf("%d buffers were replaced", replaced)
	for i := range 62 {
		require.NoError(t, a.Send(ctx, noise(i, 100)))
		wantMessage(t, ctx, b, noise(i, 100))
	}
}

func TestMembersPinNoBuffers(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	before := h.Device().Stats().PinnedBytes
	g := newGroup(t, h, nil)
	for range 20 {
		a, b := h.Pair(t, in(g), in(g))
		require.NoError(t, a.Send(ctx, noise(1, 4096)))
		wantMessage(t, ctx, b, noise(1, 4096))
	}
	stats := h.Device().Stats()
	assert.EqualValues(t, (511+128)*4096, stats.PinnedBytes-before)
	assert.Equal(t, 40, stats.QPs)
	assert.Equal(t, 1, stats.CQs)
}

func init() { device.RegisterRole("two groups", twoGroups) }

const dialsAtOnce = 20

// twoGroups connects endpoints of the default size to each other, as an ordinary user
// with the usual limit, and passes the largest message over all of them at once. It
// prints the number of endpoints as it goes, and then the pinned bytes.
func twoGroups(link device.Link, args []string) error {
	const limit, nobody = 8 << 20, 65534
	if err := errors.Join(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}), syscall.Setuid(nobody)); err != nil {
		return err
	}
	ctx, pairs := context.Background(), must(strconv.Atoi(args[0]))
	a := must(cmtest.SCM.Open(link.Name, cmtest.Options{HandshakeTimeout: cmtest.Patience}))
	if _, err := rc.Register(a.PD(), make([]byte, limit+1)); !errors.Is(err, syscall.ENOMEM) {
		return fmt.Errorf("the limit is not enforced: %v", err)
	}
	l := must(a.Listen(cmtest.AnyPort(link.Addr)))
	cfg := &rc.GroupConfig{Wait: uverbs.WaitSleep}
	servers, clients := must(rc.NewGroup(a.PD(), cfg)), must(rc.NewGroup(a.PD(), cfg))
	dialed := make([]*rc.Endpoint, pairs)
	for batch := range slices.Chunk(dialed, dialsAtOnce) {
		err := together(2*len(batch), func(i int) (err error) {
			if i < len(batch) {
				batch[i], err = a.Dial(ctx, l.Addr().String(), nil, &rc.Config{Group: clients})
				return err
			}
			return errOf(must(l.Next(ctx)).Accept(ctx, nil, &rc.Config{Group: servers}))
		})
		if err != nil {
			return err
		}
		fmt.Println(a.Device().Stats().QPs)
	}
	echoed := start(func() error {
		for left, events := pairs, make([]rc.Event, 64); left > 0; {
			for _, event := range events[:must(servers.Wait(ctx, events))] {
				if err := event.Endpoint.Send(ctx, event.Data); err != nil {
					return err
				}
				left--
			}
		}
		return nil
	})
	if err := errors.Join(together(pairs, func(i int) error { return roundTrips(ctx, dialed[i], i, 1) }), echoed()); err != nil {
		return err
	}
	if slices.ContainsFunc(dialed, func(e *rc.Endpoint) bool { return e.Err() != nil }) {
		return errors.New("a connection has ended")
	}
	fmt.Println(a.Device().Stats().PinnedBytes)
	return errors.Join(clients.Close(), servers.Close(), a.Close())
}

func TestTwoThousandMembersFitTheUsualMemlockLimit(t *testing.T) {
	device.OneKernel(t, "it is slow")
	device.OnlyRXE(t, "the kernel enforces the limit, and a NIC's rings count against it too")
	rxe.RequireGuest(t)
	pairs := cmtest.Rounds(60, 1000, 1000) // even 60 pairs would not fit without groups
	process := device.Start(t, "two groups", strconv.Itoa(pairs))
	for dialed := dialsAtOnce; dialed <= pairs; dialed += dialsAtOnce {
		require.Equal(t, strconv.Itoa(2*dialed), process.ReadLine())
	}
	t.Log(2*pairs, "endpoints are connected")
	t.Log("pinned bytes:", process.ReadLine())
	assert.Zero(t, process.Wait())
}

func TestAMemberThatLingersInCloseHoldsNoBuffer(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	g := newGroup(t, h, &rc.GroupConfig{RecvBuffers: 31})
	member, peer := h.Pair(t, &rc.Config{Group: g, Linger: cmtest.Patience}, &rc.Config{RecvDepth: 1})
	resume := holdUp(t, ctx, member, peer)
	require.NoError(t, postAndWait(ctx, peer, make([]rc.Op, 5)...))
	closed := start(member.Close)
	cmtest.Eventually(t, "Close has begun", func() bool { return errors.Is(member.Flush(cancelled()), net.ErrClosed) })
	assert.Equal(t, 31, g.Posted(), "with messages from before Close")
	require.NoError(t, postAndWait(ctx, peer, make([]rc.Op, 5)...))
	assert.Equal(t, 31, g.Posted(), "with later messages")
	resume()
	require.NoError(t, closed())
}
