package rc_test

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

func cutFabric(t *testing.T) (mend func()) {
	require.NoError(t, model.Cut(true))
	mend = func() { require.NoError(t, model.Cut(false)) }
	t.Cleanup(mend)
	return mend
}

func TestAFailureEndsTheConnectionWithoutACall(t *testing.T) {
	device.Logic(t)
	for name, idle := range map[string]time.Duration{"soon after connecting": 0, "after a rest": 400 * time.Millisecond} {
		t.Run(name, func(t *testing.T) {
			dev, ctx := openBare(t), cmtest.Context(t)
			silent, ended := dev.peer(dev.prepare(t, nil)), make(chan bool, 1)
			silent.OnEnd = func(clean bool) { ended <- clean }
			e, err := dev.prepare(t, &rc.Config{AckTimeout: time.Millisecond}).Connect(silent)
			require.NoError(t, err)
			defer e.Close()
			time.Sleep(idle)
			require.NoError(t, errOf(e.Post(ctx, rc.Op{})))
			select {
			case clean := <-ended:
				assert.False(t, clean)
			case <-ctx.Done():
				require.Fail(t, "the connection manager was not told")
			}
			cmtest.WantError(t, e.Close(), rc.ErrUnreachable, "1 operations")
		})
	}
}

func TestAStreamsPeerLearnsThatAWriteWasLost(t *testing.T) {
	device.OnlyModel(t, "it cuts the fabric")
	_, h := oneHost(t)
	a, b := streamPair(t, h, &rc.StreamConfig{AckTimeout: time.Millisecond})
	cutFabric(t)
	require.NoError(t, errOf(a.Write([]byte("lost"))))
	wantOpError(t, errOf(b.Read(make([]byte, 1))), "read", rc.ErrPeerLost)
	err := errOf(a.Write([]byte{1}))
	cmtest.WantError(t, err, rc.ErrUnreachable, "had worked")
	assert.NotContains(t, err.Error(), "firewall")
}

func TestEveryManagerTellsThePeerOfAWriteThatFailed(t *testing.T) {
	eachManager(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		a, b := streamPair(t, h, &rc.StreamConfig{AckTimeout: 30 * time.Millisecond})
		require.NoError(t, b.Endpoint().LoseQP())
		require.NoError(t, errOf(a.Write([]byte("lost"))))
		require.NoError(t, b.SetDeadline(time.Now().Add(20*time.Second))) // sooner than a keep-alive
		wantOpError(t, errOf(b.Read(make([]byte, 1))), "read", syscall.ECONNRESET)
		wantOpError(t, errOf(a.Write([]byte{1})), "write", rc.ErrUnreachable)
	})
}

func TestAnUnansweredKeepAliveLosesThePeer(t *testing.T) {
	device.Logic(t)
	dev, ctx := openBare(t), cmtest.Context(t)
	for ackTimeout, timeout := range map[time.Duration]time.Duration{time.Millisecond: 0, time.Hour: 10 * time.Millisecond} {
		silent := dev.peer(dev.prepare(t, nil))
		silent.KeepAlive, silent.KeepAliveTimeout = 10*time.Millisecond, timeout
		e, err := dev.prepare(t, &rc.Config{AckTimeout: ackTimeout}).Connect(silent)
		require.NoError(t, err)
		_, err = e.Recv(ctx, nil)
		cmtest.WantError(t, err, rc.ErrPeerLost, "keep-alive")
		assert.ErrorIs(t, err, rc.ErrUnreachable)
		require.NoError(t, e.Close())
	}
}

func TestAPathLengthensOnlyTheDefaultAckTimeout(t *testing.T) {
	device.Logic(t)
	dev := openBareOn(t, device.Require(t))
	code := func(own, path time.Duration) uint8 {
		p := dev.prepare(t, &rc.Config{AckTimeout: own})
		peer := dev.peer(p)
		peer.PathTimeout = path
		e := must(p.Connect(peer))
		defer e.Close()
		return must(e.QueryQP()).Timeout
	}
	assert.EqualValues(t, 21, code(0, 8*time.Second))
	assert.Equal(t, code(0, 0), code(0, time.Millisecond))
	assert.EqualValues(t, 18, code(time.Second, 8*time.Second))
}

func TestAGroupOutwaitsTheRetriesOfAMembersPath(t *testing.T) {
	device.Logic(t)
	dev := openBareOn(t, device.Require(t))
	g := newGroupOn(t, dev.pd, nil)
	p := dev.prepare(t, in(g))
	peer := dev.peer(p)
	peer.PathTimeout = 8 * time.Second
	defer must(p.Connect(peer)).Close()
	assert.Equal(t, 128*time.Second, g.Patience())
}

func TestTheDefaultsOutlastSixSecondsOfLoss(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	attr, err := a.QueryQP()
	require.NoError(t, err)
	lastTry := time.Duration(attr.Retries) * (4096 * time.Nanosecond << attr.Timeout)
	require.Greater(t, lastTry, 6*time.Second)
	if device.OnModel() && device.Full() {
		mend := cutFabric(t)
		ticket, err := a.Post(ctx, rc.Op{})
		require.NoError(t, err)
		time.Sleep(6 * time.Second)
		mend()
		require.NoError(t, a.Wait(ctx, ticket))
		wantMessage(t, ctx, b, nil)
	}
}

func TestAConnectionOutlastsAShortLossOfCarrier(t *testing.T) {
	link := device.OnlyModel(t, "soft-RoCE's QPs do not")
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, in(newGroup(t, h, nil)))
	writer, reader := streamPair(t, h, nil)
	for _, want := range []uverbs.EventType{uverbs.EventPortError, uverbs.EventPortActive} {
		require.NoError(t, model.SetPort(link.Name, 1, want == uverbs.EventPortActive))
		for event := (uverbs.Event{}); event.Type != want; {
			var err error
			event, err = h.Device().NextEvent(ctx)
			require.NoError(t, err)
		}
		if want == uverbs.EventPortError {
			require.NoError(t, errOf(a.Post(ctx, rc.Op{})))
			require.NoError(t, errOf(writer.Write([]byte{1})))
			require.ErrorIs(t, errOf(b.Recv(briefly(t), nil)), context.DeadlineExceeded)
		}
	}
	wantMessage(t, ctx, b, nil)
	require.NoError(t, errOf(reader.Read(make([]byte, 1))))
	wantAlive(t, ctx, b, a)
}

func TestAPeerThatDoesNotReadIsTriedLessOftenUntilItCatchesUp(t *testing.T) {
	const short, long = 12, 27
	device.RequireIsolated(t) // the counter is the whole device's
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	awaitTimer := func(want uint8) {
		cmtest.Eventually(t, "the RNR timer changes", func() bool {
			attr, err := b.QueryQP()
			require.NoError(t, err)
			return attr.RNRTimer == want
		})
	}
	awaitTimer(short)
	for i := range 17 {
		require.NoError(t, a.Send(ctx, noise(i, 4096)))
	}
	awaitTimer(long)
	if !device.OnModel() {
		packets := func() int {
			text, err := os.ReadFile(filepath.Join("/sys/class/infiniband", h.Link.Name, "ports/1/hw_counters/sent_pkts"))
			require.NoError(t, err)
			n, err := strconv.Atoi(strings.TrimSpace(string(text)))
			require.NoError(t, err)
			return n
		}
		began, before := time.Now(), packets()
		time.Sleep(500 * time.Millisecond)
		assert.Less(t, float64(packets()-before)/time.Since(began).Seconds(), 200.0, "packets a second")
	}
	for i := range 17 {
		wantMessage(t, ctx, b, noise(i, 4096))
	}
	awaitTimer(short)
}

func TestAPeerThatDoesNotReadUsesUpNoRetries(t *testing.T) {
	device.OnlyFull(t, "it waits for ten timeouts")
	ctx, h := oneHost(t)
	const ms = time.Millisecond
	type stalled struct {
		senderTimeout, receiverTimeout time.Duration
		messages                       int
	}
	// Soft-RoCE does use up retries in the cases that it is spared: see "A peer that does
	// not read" in docs/endpoints.md.
	cases := []stalled{{268 * ms, ms, 5}}
	if device.OnModel() || !strings.HasPrefix(string(must(os.ReadFile("/proc/sys/kernel/osrelease"))), "6.1.") {
		cases = append(cases, stalled{30 * ms, 30 * ms, 1}, stalled{268 * ms, 0, 1})
	}
	if device.OnModel() {
		cases = append(cases, stalled{30 * ms, 0, 1})
	}
	var checks []func()
	for _, c := range cases {
		a, b := h.Pair(t, &rc.Config{AckTimeout: c.senderTimeout}, &rc.Config{AckTimeout: c.receiverTimeout, UserReceives: true})
		ticket, err := a.Post(ctx, make([]rc.Op, c.messages)...)
		require.NoError(t, err)
		checks = append(checks, func() {
			for range c.messages {
				assert.NoError(t, b.PostRecv(rc.Buffer{}))
			}
			assert.NoError(t, a.Wait(ctx, ticket), c)
		})
	}
	time.Sleep(3 * time.Second)
	for _, check := range checks {
		check()
	}
}
