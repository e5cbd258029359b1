package interop_test

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/dtest"
)

// eachAtOnce is cmtest.Each with the managers side by side, since dtestx sleeps
// for six seconds.
func eachAtOnce(t *testing.T, test func(*testing.T, cmtest.Manager)) {
	device.OneKernel(t, "dtestx sleeps")
	device.CheckLeaks(t)
	var running sync.WaitGroup
	for _, m := range []cmtest.Manager{cmtest.SCM, cmtest.CMA} { // test/ucm has the third
		running.Go(func() { t.Run(m.Name, func(t *testing.T) { test(t, m) }) })
	}
	running.Wait()
}

func TestDtestxDialsGo(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, m cmtest.Manager) {
		host, ctx := m.NewHost(t), cmtest.Context(t)
		l, err := host.Listen(qualifierAddress(m, host.Link, dtest.XServerQualifier))
		require.NoError(t, err)
		d := startDtestClient(t, "dtestx", m, "-v")
		req, err := l.Next(ctx)
		require.NoError(t, err)
		checkDtestxPrivateData(t, req.PrivateData())
		ep, err := req.Accept(ctx, dtest.XPrivateData, nil)
		require.NoError(t, err)
		d.PlayX(ctx, ep, dtest.XServer, dtest.XClient)
	})
}

func TestGoDialsDtestx(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, m cmtest.Manager) {
		host, ctx := m.NewHost(t), cmtest.Context(t)
		dial := host.Dial
		if m.Name == cmtest.SCM.Name {
			dial = openForUDAPL(t).Dial
		}
		d := startDtestServer(t, "dtestx", m, "-v")
		d.Await("dat_psp_create success")
		ep, err := dial(ctx, qualifierAddress(m, host.Link, dtest.XServerQualifier), dtest.XPrivateData, nil)
		require.NoError(t, err)
		checkDtestxPrivateData(t, ep.PrivateData())
		d.PlayX(ctx, ep, dtest.XClient, dtest.XServer)
	})
}

// checkDtestxPrivateData allows for the zeros with which rdma_cm pads.
func checkDtestxPrivateData(t *testing.T, got []byte) {
	t.Helper()
	checkBytes(t, "the private data", got, make([]byte, max(len(got), len(dtest.XPrivateData))))
}
