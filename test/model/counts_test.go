package model_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

// startHolder starts a program that connects two contexts and then waits.
func startHolder(t *testing.T) *process {
	t.Helper()
	return start(t, requireBuilt(t, "verify"), verifyArgs(roce, model.Config{}, "hold")...)
}

func count(t *testing.T) model.Counts {
	t.Helper()
	counts, err := model.Count()
	require.NoError(t, err)
	return counts
}

func TestObjectsAreCountedUntilTheirProcessEnds(t *testing.T) {
	device.Logic(t)
	if !model.Enter(t, roce.on(model.Config{})) {
		return
	}
	holder := startHolder(t)
	holder.awaitOutput("connected")
	contexts := count(t).Contexts
	require.Len(t, contexts, 2)
	for _, usage := range contexts {
		assert.Equal(t, holder.cmd.Process.Pid, usage.PID)
		assert.Equal(t, map[model.Kind]int{"pd": 1, "mr": 1, "cq": 1, "qp": 1, "channel": 1, "async": 1, "uar": 2}, usage.Objects)
		assert.Greater(t, usage.PinnedBytes, int64(1<<19), "the region and the rings")
	}

	holder.kill()
	assert.Equal(t, model.Counts{Total: model.Usage{Objects: map[model.Kind]int{}}}, count(t))
	leaks, err := model.TakeLeaks()
	require.NoError(t, err)
	require.Len(t, leaks, 2)
	for _, usage := range leaks {
		assert.Equal(t, map[model.Kind]int{"pd": 1, "mr": 1, "cq": 1, "qp": 1}, usage.Objects)
	}

	start(t, requireBuilt(t, "verify"), verifyArgs(roce, model.Config{}, "atomics")...).requireEnd()
	leaks, err = model.TakeLeaks()
	require.NoError(t, err)
	assert.Empty(t, leaks, "of a program that destroys its objects")
}

func TestHeldCommandWaitsForItsRelease(t *testing.T) {
	device.Logic(t)
	if !model.Enter(t, roce.on(model.Config{})) {
		return
	}
	require.NoError(t, model.Hold("CREATE_QP"))
	holder := startHolder(t)
	require.NoError(t, model.AwaitHeld("CREATE_QP", 1, patience))
	assert.Zero(t, count(t).Total.Objects["qp"])
	require.NoError(t, model.Release("CREATE_QP"))
	holder.awaitOutput("connected")
	assert.Equal(t, 2, count(t).Total.Objects["qp"])
}

// A busy machine only makes the device wake less often.
func TestIdleDeviceSleeps(t *testing.T) {
	device.Logic(t)
	if !model.Enter(t, roce.on(model.Config{})) {
		return
	}
	wakings := func() (uint64, time.Duration) {
		began := time.Now()
		before, err := model.Polls()
		require.NoError(t, err)
		time.Sleep(300 * time.Millisecond)
		after, err := model.Polls()
		require.NoError(t, err)
		return after - before, time.Since(began)
	}
	n, _ := wakings()
	assert.LessOrEqual(t, n, uint64(1), "without a queue, it wakes only at its start")

	// Its sleep grows from 20 µs to 100 ms in about 160 steps.
	startHolder(t).awaitOutput("connected")
	n, took := wakings()
	assert.LessOrEqual(t, n, uint64(180+took/(100*time.Millisecond)))
}

func TestBadRequestsNameTheirFault(t *testing.T) {
	device.Logic(t)
	if !model.Enter(t, roce.on(model.Config{})) {
		return
	}
	assert.ErrorContains(t, model.Fatal("mlx5_9"), `unknown device "mlx5_9"`)
	assert.ErrorContains(t, model.SetPort(deviceName, 2, false), "mlx5_0 has no port 2")
	assert.ErrorContains(t, model.SetLID(deviceName, 1, 7), "only an InfiniBand port has a LID")
	assert.ErrorContains(t, model.SetLoss(2, 0), "no fraction from 0 to 1")
	assert.ErrorContains(t, model.Hold("CREATE_PD"), `unknown command "CREATE_PD"`)
}
