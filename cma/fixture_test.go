package cma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
)

var check = cmtest.Check

// rig is an adapter with a wildcard listener, closed when the test ends.
type rig struct {
	*cma.Adapter
	t        *testing.T
	ctx      context.Context
	link     rxe.Link
	listener *cma.Listener
	address  string // the listener's, on the link's IPv4 address
}

// newRig starts the leak check, and opens the shared link.
func newRig(t *testing.T, cfg *cma.Config) *rig {
	t.Helper()
	link := rxe.Require(t)
	rxe.CheckLeaks(t)
	return newRigOn(t, link, cfg)
}

func newRigOn(t *testing.T, link rxe.Link, cfg *cma.Config) *rig {
	t.Helper()
	a, err := cma.Open(link.Name, cfg)
	check(t, err)
	t.Cleanup(func() { check(t, a.Close()) })
	r := &rig{Adapter: a, t: t, ctx: cmtest.Context(t), link: link}
	r.listener, err = a.Listen(":0")
	check(t, err)
	r.address = r.at(link.Addr.String())
	return r
}

// at returns the listener's port on host.
func (r *rig) at(host string) string { return net.JoinHostPort(host, portOf(r.listener)) }

func portOf(l *cma.Listener) string { return strconv.Itoa(l.Addr().(*net.TCPAddr).Port) }

func (r *rig) next() *cma.Request {
	r.t.Helper()
	req, err := r.listener.Next(r.ctx)
	check(r.t, err)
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
	check(r.t, err)
	accepted, err = wait()
	check(r.t, err)
	return dialer, accepted
}

func (r *rig) newUD(cfg *ud.Config) *ud.Endpoint {
	r.t.Helper()
	u, err := r.NewUD(cfg)
	check(r.t, err)
	return u
}

// checkTraffic sends a message of several packets each way.
func (r *rig) checkTraffic(a, b *rc.Endpoint) {
	r.t.Helper()
	for _, ends := range [][2]*rc.Endpoint{{a, b}, {b, a}} {
		got := make([]byte, 4096)
		check(r.t, ends[0].Send(r.ctx, pattern(3000)))
		n, err := ends[1].Recv(r.ctx, got)
		check(r.t, err)
		checkBytes(r.t, got[:n], pattern(3000))
	}
}

// cmIDs returns the kernel's count of the device's cm_ids.
func (r *rig) cmIDs() uint64 {
	r.t.Helper()
	all, err := netlink.RdmaResourceList()
	check(r.t, err)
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

func checkBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Errorf("got %d bytes %x, want %d bytes %x", len(got), got, len(want), want)
	}
}

func checkError(t *testing.T, err, want error, text string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("got %v, want %v with %q", err, want, text)
	}
}

func checkRefused(t *testing.T, err error, reason string) {
	t.Helper()
	if reject, ok := errors.AsType[*cma.RejectError](err); !ok || !reject.ByManager || !strings.Contains(reject.Reason, reason) {
		t.Errorf("got %v, want a refusal by the manager with %q", err, reason)
	}
}

// errorOf drops a result.
func errorOf[T any](_ T, err error) error { return err }
