package interop_test

import (
	"bytes"
	"context"
	"io"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/dtest"
)

// provider returns uDAPL's provider for a manager, on the shared link.
func provider(t *testing.T, m cmtest.Manager) dtest.Provider {
	return dtest.Provider{Name: m.Name, Link: device.Require(t)}
}

func startUDAPL(t *testing.T, command ...string) *device.Process {
	t.Helper()
	return provider(t, cmtest.SCM).Run(t, command...)
}

// startDtestServer starts a program as the server, and checks its address.
func startDtestServer(t *testing.T, name string, m cmtest.Manager, args ...string) *dtest.Program {
	t.Helper()
	p := provider(t, m)
	d, told := p.StartServer(t, name, dtest.Address{IP: p.Link.Addr}, args...)
	require.Equal(t, dtest.Address{IP: p.Link.Addr}, told)
	return d
}

// startDtestClient starts a program as the client, and checks the address that dtestx answers with.
func startDtestClient(t *testing.T, name string, m cmtest.Manager, args ...string) *dtest.Program {
	t.Helper()
	p := provider(t, m)
	d, told := p.StartClient(t, name, dtest.Address{IP: p.Link.Addr}, args...)
	if name == "dtestx" {
		require.Equal(t, dtest.Address{IP: p.Link.Addr}, told)
	}
	return d
}

// scmPortOffset is what uDAPL's scm provider adds to a qualifier to get a port.
const scmPortOffset = 1000

func qualifierAddress(m cmtest.Manager, link device.Link, qualifier int) string {
	if m.Name == cmtest.SCM.Name {
		qualifier += scmPortOffset
	}
	return netip.AddrPortFrom(link.Addr, uint16(qualifier)).String()
}

// openForUDAPL opens an scm adapter that can dial uDAPL.
func openForUDAPL(t *testing.T) *scm.Adapter {
	t.Helper()
	a, err := scm.Open(device.Require(t).Name, &scm.Config{GIDIndex: new(0)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	return a
}

func checkDisconnected(ctx context.Context, t *testing.T, ep *rc.Endpoint) {
	t.Helper()
	_, err := ep.Recv(ctx, nil)
	require.Same(t, io.EOF, err)
	require.NoError(t, ep.Close())
}

// counting returns n bytes that count up from first.
func counting(first byte, n int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = first + byte(i%251)
	}
	return data
}

func checkBytes(t *testing.T, what string, got, want []byte) {
	t.Helper()
	require.True(t, bytes.Equal(got, want), "%s is %x, want %x", what, got, want)
}
