package interop_test

import (
	"fmt"
	"net"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// dtestcm's client makes all its connections and then disconnects them. Each
// request has 48 bytes that count from 1, and each reply 48 that count from 2.
const dtestcmDataSize = 48

func dtestcmConnections() int { return cmtest.Rounds(20, 200, 200) }

// dtestcmConfig keeps that many endpoints within the usual memlock limit.
var dtestcmConfig = &rc.Config{MaxMessage: 64}

func dtestcmArgs(qualifier int) []string {
	return []string{"-w", "-c", strconv.Itoa(dtestcmConnections()), "-p", strconv.Itoa(qualifier)}
}

func TestDtestcmDialsGo(t *testing.T) {
	device.OneKernel(t, "it tests the handshake")
	device.CheckLeaks(t)
	host, ctx := cmtest.SCM.NewHost(t), cmtest.Context(t)
	d := startDtestClient(t, "dtestcm", cmtest.SCM, dtestcmArgs(host.Listener.Addr().(*net.TCPAddr).Port-scmPortOffset)...)

	var endpoints []*rc.Endpoint
	for range dtestcmConnections() {
		req, err := host.Listener.Next(ctx)
		require.NoError(t, err)
		checkBytes(t, "the request's private data", req.PrivateData(), counting(1, dtestcmDataSize))
		ep, err := req.Accept(ctx, counting(2, dtestcmDataSize), dtestcmConfig)
		require.NoError(t, err)
		endpoints = append(endpoints, ep)
	}
	for _, ep := range endpoints {
		checkDisconnected(ctx, t, ep)
	}
	d.CheckEnd(fmt.Sprintf("ALL %d CONNECTED on Client!", dtestcmConnections()), "DAPL Connection Test Complete.")
}

func TestGoDialsDtestcm(t *testing.T) {
	device.OneKernel(t, "it tests the handshake")
	device.CheckLeaks(t)
	const qualifier = 21000
	a, ctx := openForUDAPL(t), cmtest.Context(t)
	address := qualifierAddress(cmtest.SCM, device.Require(t), qualifier)
	d := startDtestServer(t, "dtestcm", cmtest.SCM, dtestcmArgs(qualifier)...)

	var endpoints []*rc.Endpoint
	for range dtestcmConnections() {
		ep, err := a.Dial(ctx, address, counting(1, dtestcmDataSize), dtestcmConfig)
		require.NoError(t, err)
		checkBytes(t, "the reply's private data", ep.PrivateData(), counting(2, dtestcmDataSize))
		endpoints = append(endpoints, ep)
	}
	// It takes any event for an established connection, so ask each QP.
	d.Await(fmt.Sprintf("ALL %d CONNECTED on Server!", dtestcmConnections()))
	for _, ep := range endpoints {
		require.NoError(t, ep.Probe(ctx))
		require.NoError(t, ep.Close())
	}
	d.CheckEnd("DAPL Connection Test Complete.")
}
