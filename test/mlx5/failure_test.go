package mlx5_test

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

// The device flushes nothing in either case, so only its event can end a wait.
func TestAFailedDeviceWakesEveryWaiter(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name   string
		config model.Config
		fail   func(device string) error
	}{
		{"fatal error", model.Config{}, model.Fatal},
		{"removal", model.Config{Removable: true}, model.Remove},
	} {
		t.Run(c.name, func(t *testing.T) {
			if !underModel(t, c.config) {
				return
			}
			l := newLoopback(t)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			modes := []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitSleep, uverbs.WaitSolicited, uverbs.WaitPoll}
			const perCQ = 2
			ended := make(chan error, perCQ*len(modes))
			var qp *uverbs.QP
			for _, mode := range modes {
				cq := l.newCQ(16)
				qp = l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{})
				require.NoError(t, qp.PostRecv(uverbs.RecvRequest{SGEs: l.sges(0, 64)}))
				waiting := make(chan struct{}, perCQ)
				for range perCQ {
					go func() {
						tests := 0
						ended <- cq.WaitUntil(ctx, mode, func() bool {
							if tests++; tests == 2 { // the first is before it waits
								waiting <- struct{}{}
							}
							return false
						})
					}()
				}
				for range perCQ {
					<-waiting
				}
				if mode != uverbs.WaitPoll {
					awaitSleepers(cq, perCQ)
				}
			}

			require.NoError(t, c.fail(deviceName))
			for range cap(ended) {
				err := <-ended
				assert.ErrorIs(t, err, syscall.EIO)
				assert.ErrorContains(t, err, "the device has failed or was removed")
			}
			event, err := l.dev.NextEvent(ctx)
			require.NoError(t, err)
			assert.Equal(t, uverbs.EventDeviceFatal, event.Type)
			assert.ErrorIs(t, qp.PostSend(l.write(0, nil)), syscall.EIO)
			assert.ErrorIs(t, qp.PostRecv(uverbs.RecvRequest{}), syscall.EIO)
			_, err = l.dev.NewCQ(1)
			assert.ErrorIs(t, err, syscall.EIO)
		})
	}
}

func TestAFailedCommandLeavesNothingBehind(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	device.CheckLeaks(t)
	for _, name := range []model.CommandName{"GET_CONTEXT", "ALLOC_UAR", "MMAP", "CREATE_COMP_CHANNEL"} {
		require.NoError(t, model.FailCommand(name, 1, syscall.ENOSPC))
		_, err := uverbs.Open(deviceName, nil)
		require.ErrorIs(t, err, syscall.ENOSPC, name)
	}

	l := newLoopback(t)
	cq := l.newCQ(16)
	mapped := ringBytes(t)
	for name, command := range map[model.CommandName]func() error{
		"CREATE_CQ": func() error { _, err := l.dev.NewCQ(1000); return err },
		"RESIZE_CQ": func() error { return cq.Resize(1000) },
		"CREATE_SRQ": func() error {
			_, err := l.pd.NewSRQ(&uverbs.SRQConfig{Depth: 1000})
			return err
		},
		"CREATE_QP": func() error {
			_, err := l.pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: cq, RecvCQ: cq, Caps: uverbs.QPCaps{SendDepth: 100}})
			return err
		},
	} {
		require.NoError(t, model.FailCommand(name, 1, syscall.ENOSPC))
		assert.ErrorIs(t, command(), syscall.ENOSPC, name)
		assert.Equal(t, mapped, ringBytes(t), name)
	}
	require.NoError(t, l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{}).PostSend(l.write(0, nil)))
	succeeded(t, cq)
}

func TestAQueueThatIsNotDestroyedKeepsItsRing(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	l := newLoopback(t)
	cq := l.newCQ(16)
	qp := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{})
	require.NoError(t, model.FailCommand("DESTROY_QP", 1, syscall.EBUSY))
	require.ErrorIs(t, qp.Close(), syscall.EBUSY)
	require.NoError(t, qp.PostSend(l.write(0, []byte("still here"))))
	succeeded(t, cq)
	assert.Equal(t, "still here", string(l.mr.Bytes()[:10]))
}

// A forked child must not share the rings' pages, or a later write could move the
// parent to a copy that the device does not see.
func TestRingsAreLeftOutOfAFork(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	l := newLoopback(t)
	before := ringBytes(t)
	cq := l.newCQ(1<<15 - 1)
	assert.GreaterOrEqual(t, ringBytes(t)-before, uint64(64<<15))
	require.NoError(t, cq.Close())
	assert.Equal(t, before, ringBytes(t))
}

func TestARingBeyondTheMemlockLimitNamesTheLimit(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	l := newLoopback(t)
	cq := l.newCQ(16)
	// Root is exempt through CAP_IPC_LOCK, which another effective user lacks.
	if syscall.Seteuid(65534) == nil {
		defer func() { require.NoError(t, syscall.Seteuid(0)) }()
	}
	const limit = 256 << 10
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}))
	_, cqErr := l.dev.NewCQ(8191)
	_, srqErr := l.pd.NewSRQ(&uverbs.SRQConfig{Depth: 16383})
	_, qpErr := l.pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: cq, RecvCQ: cq, Caps: uverbs.QPCaps{SendDepth: 2048}})
	for _, err := range []error{cqErr, cq.Resize(8191), srqErr, qpErr} {
		assert.ErrorIs(t, err, syscall.ENOMEM)
		assert.ErrorContains(t, err, fmt.Sprintf("queues are pinned memory: RLIMIT_MEMLOCK is %d bytes", limit))
	}
}
