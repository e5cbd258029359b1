package cma_test

import (
	"bytes"
	"context"
	"net"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
)

// rig is an adapter with a wildcard listener, closed when the test ends.
type rig struct {
	*cma.Adapter
	t        *testing.T
	ctx      context.Context
	link     rxe.Link
	listener *cma.Listener
	address  string // the listener's, on the link's IPv4 address
}

func requireLink(t *testing.T) rxe.Link {
	t.Helper()
	return device.OnlyRXE(t, "the model has no rdma_cm")
}

// newRig starts the leak check, and opens the shared link.
func newRig(t *testing.T, cfg *cma.Config) *rig {
	t.Helper()
	link := requireLink(t)
	rxe.CheckLeaks(t)
	return newRigOn(t, link, cfg)
}

func newRigOn(t *testing.T, link rxe.Link, cfg *cma.Config) *rig {
	t.Helper()
	a, err := cma.Open(link.Name, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	r := &rig{Adapter: a, t: t, ctx: cmtest.Context(t), link: link}
	r.listener, err = a.Listen(":0")
	require.NoError(t, err)
	r.address = r.at(link.Addr.String())
	return r
}

// at returns the listener's port on host.
func (r *rig) at(host string) string { return net.JoinHostPort(host, portOf(r.listener)) }

func portOf(l *cma.Listener) string { return strconv.Itoa(l.Addr().(*net.TCPAddr).Port) }

func (r *rig) next() *cma.Request {
	r.t.Helper()
	req, err := r.listener.Next(r.ctx)
	require.NoError(r.t, err)
	return req
}

func (r *rig) startDial(address string, privateData []byte) func() (*rc.Endpoint, error) {
	return cmtest.Go(func() (*rc.Endpoint, error) { return r.Dial(r.ctx, address, privateData, nil) })
}

func (r *rig) startDialUD(u *ud.Endpoint, privateData []byte) func() (*ud.Peer, error) {
	return cmtest.Go(func() (*ud.Peer, error) { return r.DialUD(r.ctx, u, r.address, privateData) })
}

// pair connects to the rig's listener at address.
func (r *rig) pair(address string) (dialer, accepted *rc.Endpoint) {
	r.t.Helper()
	wait := cmtest.Go(func() (*rc.Endpoint, error) {
		req, err := r.listener.Next(r.ctx)
		if err != nil {
			return nil, err
		}
		return req.Accept(r.ctx, nil, nil)
	})
	dialer, err := r.Dial(r.ctx, address, nil, nil)
	require.NoError(r.t, err)
	accepted, err = wait()
	require.NoError(r.t, err)
	return dialer, accepted
}

func (r *rig) newUD(cfg *ud.Config) *ud.Endpoint {
	r.t.Helper()
	u, err := r.NewUD(cfg)
	require.NoError(r.t, err)
	return u
}

// checkTraffic sends a message of several packets each way.
func (r *rig) checkTraffic(a, b *rc.Endpoint) {
	r.t.Helper()
	for _, ends := range [][2]*rc.Endpoint{{a, b}, {b, a}} {
		got := make([]byte, 4096)
		require.NoError(r.t, ends[0].Send(r.ctx, pattern(3000)))
		n, err := ends[1].Recv(r.ctx, got)
		require.NoError(r.t, err)
		assert.Equal(r.t, pattern(3000), got[:n])
	}
}

// cmIDs returns the kernel's count of the device's cm_ids.
func (r *rig) cmIDs() uint64 {
	r.t.Helper()
	all, err := netlink.RdmaResourceList()
	require.NoError(r.t, err)
	for _, device := range all {
		if device.Name == r.link.Name {
			return device.RdmaResourceSummaryEntries["cm_id"]
		}
	}
	r.t.Fatalf("netlink does not list %s", r.link.Name)
	return 0
}

// checkSettles checks, when the test ends and while the adapter is still open,
// that every cm_id made from now on is gone. Closing the adapter would hide one.
func (r *rig) checkSettles() {
	before := r.cmIDs()
	r.t.Cleanup(func() {
		cmtest.Eventually(r.t, "the cm_ids are gone", func() bool {
			return len(r.Stats().Handshakes.Records) == 0 && r.cmIDs() == before
		})
	})
}

// pattern returns n bytes, none of them zero.
func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(1 + i%251)
	}
	return b
}

func padded(data []byte, size int) []byte {
	return append(bytes.Clone(data), make([]byte, size-len(data))...)
}

func checkRefused(t *testing.T, err error, reason string) {
	t.Helper()
	var reject *cma.RejectError
	require.ErrorAs(t, err, &reject)
	assert.True(t, reject.ByManager, err)
	assert.Contains(t, reject.Reason, reason)
}

// checkError checks what err wraps, and what it says.
func checkError(t *testing.T, err, want error, text string) {
	t.Helper()
	assert.ErrorIs(t, err, want)
	assert.ErrorContains(t, err, text)
}

// errorOf drops a result.
func errorOf[T any](_ T, err error) error { return err }
