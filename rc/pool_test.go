package rc_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

// smallest is the config of `scm-pingpong --connections`.
var smallest = &rc.Config{MaxMessage: 64, SendDepth: 1, RecvDepth: 1}

// pair connects two endpoints of the device, with no manager.
func (b bare) pair(t *testing.T, cfg *rc.Config) (x, y *rc.Endpoint) {
	t.Helper()
	p, q := b.prepare(t, cfg), b.prepare(t, cfg)
	toP, toQ := b.peer(p), b.peer(q)
	x, err := p.Connect(toQ)
	require.NoError(t, err)
	y, err = q.Connect(toP)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, errors.Join(x.Close(), y.Close())) })
	rc.AwaitSpare(b.pd)
	return x, y
}

// fillPool leaves a warm pool with what n closed endpoints had.
func (b bare) fillPool(t *testing.T, n int, cfg *rc.Config) uverbs.Stats {
	rc.WarmPool(b.pd)
	var all []*rc.Endpoint
	for range n / 2 {
		x, y := b.pair(t, cfg)
		all = append(all, x, y)
	}
	for _, e := range all {
		require.NoError(t, e.Close())
	}
	return b.pd.Device().Stats()
}

func TestAReusedCQAndBuffersKeepNothingOfTheLastConnection(t *testing.T) {
	dev, ctx := openBare(t), cmtest.Context(t)
	rc.WarmPool(dev.pd)
	secret := bytes.Repeat([]byte("secret"), 100)
	var closed []*rc.Endpoint
	var reusedCQs, reusedBuffers int
	qpns := map[uint32]bool{}
	for round := range 6 {
		x, y := dev.pair(t, nil)
		for _, e := range []*rc.Endpoint{x, y} {
			assert.Empty(t, bytes.Trim(e.Buffers(), "\x00"), "the buffers of round %d", round)
			if slices.ContainsFunc(closed, func(old *rc.Endpoint) bool { return old.CQ() == e.CQ() }) {
				reusedCQs++
			}
			if slices.ContainsFunc(closed, func(old *rc.Endpoint) bool { return &old.Buffers()[0] == &e.Buffers()[0] }) {
				reusedBuffers++
			}
			assert.False(t, qpns[e.Info().QPN], "a QP's number is used again")
			qpns[e.Info().QPN] = true
		}
		require.NoError(t, errors.Join(x.Send(ctx, []byte{byte(round)}), x.Flush(ctx)))
		// Calls on the closed endpoints must not take the completion.
		for _, old := range closed {
			old.Abort(nil)
			require.ErrorIs(t, old.Send(ctx, secret), net.ErrClosed)
			require.ErrorIs(t, errOf(old.Recv(ctx, nil)), net.ErrClosed)
		}
		got := make([]byte, len(secret))
		n, err := y.Recv(ctx, got)
		require.NoError(t, err)
		require.Equal(t, []byte{byte(round)}, got[:n])
		// This one stays in the staging ring, a receive buffer and the CQ.
		require.NoError(t, errors.Join(x.Send(ctx, secret), x.Close(), y.Close()))
		closed = append(closed, x, y)
	}
	assert.GreaterOrEqual(t, reusedCQs, 6)
	assert.GreaterOrEqual(t, reusedBuffers, 6)
}

func TestEndpointsOfOneSlabHaveBuffersOfTheirOwn(t *testing.T) {
	dev := openBare(t)
	rc.WarmPool(dev.pd)
	var all []*rc.Endpoint
	for range 6 {
		x, y := dev.pair(t, smallest)
		all = append(all, x, y)
	}
	assert.LessOrEqual(t, dev.pd.Device().Stats().MRs, len(all)/3)
	for i, e := range all {
		copy(e.Buffers(), noise(i, len(e.Buffers())))
	}
	for i, e := range all {
		assert.Equal(t, noise(i, len(e.Buffers())), e.Buffers())
	}
}

func TestAColdPoolKeepsNothing(t *testing.T) {
	dev := openBare(t)
	for range rc.WarmAfter/2 - 1 {
		x, y := dev.pair(t, smallest)
		require.NoError(t, errors.Join(x.Close(), y.Close()))
		left := dev.pd.Device().Stats()
		require.Zero(t, left.QPs+left.CQs+left.MRs, "left %+v", left)
	}
}

func TestAPoolIsBoundedAndEmptiesWhenTheRunEnds(t *testing.T) {
	device.OneKernel(t, "it makes 80 endpoints")
	dev := openBare(t)
	cfg := &rc.Config{}
	if device.OnModel() { // where the memlock limit binds
		cfg = smallest
	}
	kept := dev.fillPool(t, rc.MaxIdleCQs+16, cfg)
	assert.Equal(t, 1, kept.QPs, "the spare")
	assert.Equal(t, rc.MaxIdleCQs+1, kept.CQs)
	assert.LessOrEqual(t, kept.PinnedBytes, int64(rc.MaxIdleBytes+rc.MaxSlabSize))
	rc.LetPoolExpire(dev.pd)
	cmtest.Eventually(t, "the pool is empty", func() bool {
		left := dev.pd.Device().Stats()
		return left.QPs+left.CQs+left.MRs == 0
	})
}

// The leak check is the oracle: it also fails on what is still open when the device closes.
func TestAPoolGoesWithItsAdapter(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		h := m.NewHost(t)
		rc.WarmPool(h.PD())
		a, _ := h.Pair(t, nil, nil)
		require.NoError(t, a.Close())
		h.Pair(t, nil, nil)
		require.NoError(t, h.Close())
	})
}

func TestAPoolGivesWayToAnObjectThatALimitRefuses(t *testing.T) {
	link := device.RequireIsolated(t)
	dev := openBare(t)
	require.NotZero(t, dev.fillPool(t, 4, nil).MRs)
	cmtest.LimitObjects(t, link.Name, 0)
	mr, err := dev.pd.Register(make([]byte, 1), 0)
	require.NoError(t, err)
	require.NoError(t, mr.Close())
}

func init() { device.RegisterRole("pool under memlock", poolUnderMemlock) }

// poolUnderMemlock prints how many endpoints an ordinary user gets from a warm pool.
// It then fills the pool, and registers all that the limit allows.
func poolUnderMemlock(link device.Link, _ []string) error {
	const limit, nobody = 8 << 20, 65534
	if err := errors.Join(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}), syscall.Setuid(nobody)); err != nil {
		return err
	}
	a, err := cmtest.SCM.Open(link.Name, cmtest.Options{})
	if err != nil {
		return err
	}
	prepareAndClose := func(most int) (made int, err error) {
		rc.WarmPool(a.PD())
		for ; made < most; made++ {
			p, err := rc.Prepare(a.PD(), a.Port(), nil)
			if err != nil {
				return made, err
			}
			defer p.Close()
		}
		rc.AwaitSpare(a.PD())
		return made, nil
	}
	made, stopped := prepareAndClose(200)
	fmt.Println(made, errors.Is(stopped, syscall.ENOMEM))
	if _, err := prepareAndClose(8); err != nil {
		return err
	}
	fmt.Println(a.Stats().Objects.PinnedBytes > 0)
	mr, err := a.PD().Register(make([]byte, limit), 0)
	if err != nil {
		return err
	}
	return errors.Join(mr.Close(), a.Close())
}

func TestAPoolGivesWayUnderTheMemlockLimit(t *testing.T) {
	device.OneKernel(t, "it is slow")
	device.OnlyRXE(t, "the kernel enforces the limit, and a NIC's rings count against it too")
	rxe.RequireGuest(t)
	user := device.Start(t, "pool under memlock")
	assert.Equal(t, fmt.Sprint(8<<20/(80<<10), " true"), user.ReadLine(), "endpoints, and whether ENOMEM ended them")
	assert.Equal(t, "true", user.ReadLine(), "whether the pool held memory")
	assert.Zero(t, user.Wait(), user.Stderr())
}

func TestASpareServesOnlyItsOwnConfig(t *testing.T) {
	device.Logic(t)
	dev := openBare(t)
	rc.WarmPool(dev.pd)
	for _, size := range []int{64, 64, 128, 64} {
		x, y := dev.pair(t, &rc.Config{MaxMessage: size})
		assert.Equal(t, [2]int{size, size}, [2]int{x.Info().MaxMessage, y.Info().MaxMessage})
	}
}

func TestAPortEventEndsWhatThePoolKnowsOfThePort(t *testing.T) {
	link := device.OnlyModel(t, "it changes the shared port")
	dev := openBare(t)
	rc.WarmPool(dev.pd)
	dev.pair(t, nil)
	require.NoError(t, model.SetPort(link.Name, 1, false))
	t.Cleanup(func() { require.NoError(t, model.SetPort(link.Name, 1, true)) })
	for event := (uverbs.Event{}); event.Type != uverbs.EventPortError; {
		var err error
		event, err = dev.pd.Device().NextEvent(cmtest.Context(t))
		require.NoError(t, err)
	}
	require.ErrorIs(t, errOf(rc.Prepare(dev.pd, 1, nil)), uverbs.ErrPortDown)
	require.ErrorIs(t, errOf(rc.Prepare(dev.pd, 2, nil)), os.ErrInvalid)
}
