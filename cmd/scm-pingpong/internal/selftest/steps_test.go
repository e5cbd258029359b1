package selftest

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

func TestMain(m *testing.M) { device.Main(m) }

// testPort returns the port of the shared link, under the leak check.
func testPort(t *testing.T) Port {
	t.Helper()
	link := device.Require(t)
	device.CheckLeaks(t)
	a, err := scm.Open(link.Name, nil)
	require.NoError(t, err)
	defer a.Close()
	source, err := a.DefaultGID()
	require.NoError(t, err)
	return Port{Device: link.Name, Number: a.Port(), GIDIndex: source.Index}
}

func TestCountersWrapIfThereIsTime(t *testing.T) {
	device.Logic(t)
	port, ctx := testPort(t), cmtest.Context(t)
	var requests uint32
	wrap := verbStep{run: func(p *pair) error {
		defer func() { requests = p.sequence }()
		return wrapCounters(p)
	}}
	wrap.wrapTime = time.Nanosecond
	err := wrap.runOn(ctx, port, uverbs.RC)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "too slow")
	wrap.wrapTime = time.Hour
	assert.NoError(t, wrap.runOn(ctx, port, uverbs.RC))
	assert.Greater(t, requests, uint32(1<<16))
}

// Each fault changes a request after the expected result has been fixed, as a faulty provider would.
func TestPlantedFaultsAreFound(t *testing.T) {
	device.Logic(t)
	port := testPort(t)
	flipSource := func(p *pair, x *transfer) { p.local.bytes(x.local[0])[17] ^= 1 }
	for _, c := range []struct {
		op    uverbs.Op
		plant func(*pair, *transfer)
		want  string
	}{
		{uverbs.OpSend, flipSource, "byte 17 is"},
		{uverbs.OpWriteImm, flipSource, "byte 17 is"},
		{uverbs.OpRead, func(_ *pair, x *transfer) { x.request.RemoteAddr++ }, "byte 0 is"},
		{uverbs.OpSend, func(_ *pair, x *transfer) { x.request.SGEs[0].Length-- }, "the length is 63, not 64"},
		{uverbs.OpSend, func(_ *pair, x *transfer) { x.request.Op = uverbs.OpSendImm }, "the set of flags"},
		{uverbs.OpSendImm, func(_ *pair, x *transfer) { x.request.Imm++ }, "the immediate data"},
		{uverbs.OpWriteImm, func(_ *pair, x *transfer) { x.request.RKey = uverbs.NextKey(x.request.RKey) }, "status"},
		{uverbs.OpSend, func(p *pair, _ *transfer) { p.remote.mr.Bytes()[memorySize-1] = 1 }, "outside the buffers"},
	} {
		faulty := verbStep{run: func(p *pair) error {
			x := p.prepare(message{op: c.op, size: 64})
			posted := x
			posted.request.SGEs = slices.Clone(x.request.SGEs)
			c.plant(p, &posted)
			require.NoError(t, p.postReceive(x))
			if err := p.execute(p.local, posted.request); err != nil {
				return err
			}
			return p.verify(x)
		}}
		assert.ErrorContains(t, faulty.runOn(cmtest.Context(t), port, uverbs.RC), c.want)
	}
}

func TestUnexpectedCompletionsAreFound(t *testing.T) {
	device.Logic(t)
	port := testPort(t)
	for want, run := range map[string]func(*pair) error{
		"an extra completion": func(p *pair) error {
			_, err := p.send(message{op: uverbs.OpSend})
			return err
		},
		`is "success", not`: func(p *pair) error {
			x := p.prepare(message{op: uverbs.OpWrite, size: 8})
			x.request.Flags = uverbs.SendSignaled
			return p.mustFail(x, uverbs.StatusRemoteAccess)
		},
		"the new value": func(p *pair) error {
			return p.atomic(uverbs.SendRequest{Op: uverbs.OpFetchAdd, Operand: 2}, atomicStart+1)
		},
	} {
		assert.ErrorContains(t, verbStep{run: run}.runOn(cmtest.Context(t), port, uverbs.RC), want)
	}
}

func TestLostDatagramsFailTheirStep(t *testing.T) {
	device.OnlyModel(t, "it injects a fault")
	port := testPort(t)
	t.Cleanup(func() { assert.NoError(t, model.Reset()) })
	require.NoError(t, model.SetLoss(1, 1))
	for _, transport := range []uverbs.QPType{uverbs.UC, uverbs.UD} {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		assert.ErrorContains(t, verbSteps[0].runOn(ctx, port, transport), "no completion")
	}
}
