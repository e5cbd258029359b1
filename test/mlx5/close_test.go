package mlx5_test

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

// A kernel that removes a device refuses commands first, and stops its QPs and MRs later.
func TestMemoryStaysPinnedUntilARemovalIsComplete(t *testing.T) {
	if !underModel(t, model.Config{Removable: true}) {
		return
	}
	l := newLoopback(t)
	pinned := l.dev.Stats().PinnedBytes
	require.NoError(t, model.FailCommand("DEREG_MR", 1, syscall.EIO))
	require.ErrorIs(t, l.mr.Close(), syscall.EIO, "the device still has the MR")
	assert.Equal(t, pinned, l.dev.Stats().PinnedBytes)

	require.NoError(t, model.Remove(deviceName))
	require.NoError(t, l.mr.Close())
	assert.Zero(t, l.dev.Stats().PinnedBytes)
}

// Giving a QP's register back waits for the making of another QP, which waits for the firmware.
func TestClosingAQPDoesNotHoldUpItsCQ(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	l := newLoopback(t)
	cq := l.newCQ(16)
	closing, busy := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{}), l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{})
	other := l.newCQ(16)

	require.NoError(t, model.Hold("ALLOC_UAR"))
	results := make(chan error, 2)
	defer func() {
		require.NoError(t, model.Release("ALLOC_UAR"))
		assert.NoError(t, errors.Join(<-results, <-results))
	}()
	go func() {
		var err error
		for i := 0; i < 32 && err == nil; i++ { // more than one page has registers for
			_, err = l.pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: other, RecvCQ: other})
		}
		results <- err
	}()
	assert.NoError(t, model.AwaitHeld("ALLOC_UAR", 1, time.Minute))
	go func() { results <- closing.Close() }()

	require.Eventually(t, func() bool {
		lane := verbs.LaneOf(cq)
		lane.Lock()
		defer lane.Unlock()
		return verbs.QPOf(closing).Err() == net.ErrClosed
	}, 20*time.Second, time.Millisecond, "the QP leaves its CQ")
	require.NoError(t, busy.PostSend(l.write(0, nil)))
	succeeded(t, cq)
}
