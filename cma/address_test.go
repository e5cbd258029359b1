package cma_test

import (
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func TestAWildcardListenerServesEveryAddress(t *testing.T) {
	r := newRig(t, nil)
	own, err := r.DefaultGID()
	require.NoError(t, err)
	hosts := map[string]netip.Addr{"localhost": own.GID.Addr(), "::1": own.GID.Addr(), "": own.GID.Addr()}
	for _, ip := range []netip.Addr{r.link.Addr, r.link.Addr6, r.link.LinkLocal} {
		hosts[ip.String()] = ip
	}
	for host, ip := range hosts {
		dialer, accepted := r.pair(r.at(host))
		r.checkTraffic(dialer, accepted)
		want := r.at(ip.String())
		if dialer.RemoteAddr().String() != want || accepted.LocalAddr().String() != want ||
			dialer.LocalAddr().String() != accepted.RemoteAddr().String() {
			t.Errorf("%q connected %v to %v, and the listener has %v to %v",
				host, dialer.LocalAddr(), dialer.RemoteAddr(), accepted.RemoteAddr(), accepted.LocalAddr())
		}
	}
}

func TestAListenerOnOneAddressServesRCAndUD(t *testing.T) {
	r := newRig(t, nil)
	u := r.newUD(nil)
	for _, ip := range []netip.Addr{r.link.Addr, r.link.Addr6, r.link.LinkLocal} {
		var err error
		r.listener, err = r.Listen(cmtest.AnyPort(ip))
		require.NoError(t, err)
		r.address = r.listener.Addr().String()
		r.checkTraffic(r.pair(r.address))
		wait := r.startDialUD(u, nil)
		dialer, err := r.next().AcceptUD(r.ctx, u, nil)
		require.NoError(t, err)
		listener, err := wait()
		require.NoError(t, err)
		if dialer.Addr != listener.Addr || dialer.Addr.GID() != ip.As16() {
			t.Errorf("on %v, found %v and %v", ip, dialer.Addr, listener.Addr)
		}
		require.NoError(t, u.SendTo(r.ctx, nil, dialer.Addr))
		require.NoError(t, errorOf(u.RecvMessage(r.ctx, nil)))
	}
}

func TestAFailedListenSaysWhyAndLeavesNothing(t *testing.T) {
	r := newRig(t, nil)
	specific, err := r.Listen(cmtest.AnyPort(r.link.Addr))
	require.NoError(t, err)
	r.checkSettles()
	for _, c := range []struct {
		address string
		want    error
		text    string
	}{
		{r.at(""), syscall.EADDRINUSE, ""},
		{r.address, syscall.EADDRINUSE, ""},
		{specific.Addr().String(), syscall.EADDRINUSE, ""},
		{":" + portOf(specific), syscall.EADDRINUSE, ""},
		{"localhost:0", os.ErrInvalid, "loopback"},
		{"[::1]:0", os.ErrInvalid, "loopback"},
		{"192.0.2.1:0", syscall.EADDRNOTAVAIL, "not an address of port 1 of " + r.link.Name},
		{cmtest.AnyPort(r.link.LinkLocal.WithZone("")), os.ErrInvalid, "needs its interface"},
	} {
		checkError(t, errorOf(r.Listen(c.address)), c.want, c.text)
	}
}

func TestAClosedListenersPortIsFreeAtOnce(t *testing.T) {
	r := newRig(t, nil)
	dialer, accepted := r.pair(r.address)
	require.NoError(t, r.listener.Close())
	var err error
	r.listener, err = r.Listen(r.address)
	require.NoError(t, err)
	r.checkTraffic(dialer, accepted)
	r.checkTraffic(r.pair(r.address))
}

func TestGIDIndexFixesTheSource(t *testing.T) {
	r := newRig(t, nil)
	own, err := r.DefaultGID()
	require.NoError(t, err)
	fixed := newRigOn(t, r.link, &cma.Config{GIDIndex: &own.Index})
	fixed.checkTraffic(fixed.pair(fixed.address))
	checkError(t, errorOf(fixed.Dial(r.ctx, fixed.at(r.link.Addr6.String()), nil, nil)), uverbs.ErrNoGID, "IPv6")
}

func TestAnAdapterKeepsToItsDevice(t *testing.T) {
	requireLink(t)
	rxe.RequireGuest(t)
	link := rxe.NewLink(t, nil)
	r := newRig(t, nil)
	other := newRigOn(t, link.Link, nil)
	r.checkSettles()
	other.checkSettles()

	checkRefused(t, errorOf(other.Dial(r.ctx, r.at(link.Addr.String()), nil, nil)),
		"serves only port 1 of "+r.link.Name+", and "+link.Addr.String()+" is on port 1 of "+link.Name)
	checkError(t, errorOf(r.Dial(r.ctx, other.address, nil, nil)), syscall.ENETUNREACH, "not on port 1 of "+r.link.Name)
	checkError(t, errorOf(r.Listen(cmtest.AnyPort(link.Addr))), syscall.EADDRNOTAVAIL, "not an address")
	// The guest has no default route.
	checkError(t, errorOf(r.Dial(r.ctx, "192.0.2.1:1", nil, nil)), syscall.ENETUNREACH, "resolve")

	found, err := cma.OpenFor(r.ctx, other.address, nil)
	require.NoError(t, err)
	defer found.Close()
	if name := found.Device().Name(); name != link.Name {
		t.Errorf("OpenFor chose %s, want %s", name, link.Name)
	}
}

func TestRemovingTheDeviceReachesEverything(t *testing.T) {
	requireLink(t)
	rxe.RequireGuest(t)
	link := rxe.NewLink(t, nil)
	r := newRigOn(t, link.Link, nil)
	ended := r.blockOnEverything()
	removed := cmtest.Go(func() (any, error) { return nil, link.DeleteDevice() })
	ended(syscall.ENODEV, "being removed")
	checkError(t, errorOf(r.listener.Next(r.ctx)), net.ErrClosed, "being removed")
	require.NoError(t, r.Close())
	require.NoError(t, errorOf(removed()))
}

// The kernel raises this one only for a bond.
func TestAnAddressChangeReachesEverything(t *testing.T) {
	const unreachable, addrChange = 7, 14
	r := newRig(t, nil)
	dialer, accepted := r.pair(r.address)
	r.Raise(unreachable, -int32(syscall.ETIMEDOUT)) // as after a neighbour's update
	r.checkTraffic(dialer, accepted)
	ended := r.blockOnEverything()
	r.Raise(addrChange, 0)
	ended(syscall.ENETRESET, "failover")
}

// blockOnEverything starts a blocking call on one of each thing that an adapter
// makes, and returns the function that checks how they end.
func (r *rig) blockOnEverything() func(want error, text string) {
	dialer, accepted := r.pair(r.address)
	u := r.newUD(nil)
	bound, err := r.Listen(cmtest.AnyPort(r.link.Addr))
	require.NoError(r.t, err)
	ends := []func() (int, error){
		cmtest.Go(func() (int, error) { return dialer.Recv(r.ctx, nil) }),
		cmtest.Go(func() (int, error) { return accepted.Recv(r.ctx, nil) }),
	}
	waits := []func() (any, error){
		cmtest.Go(func() (any, error) { return u.RecvMessage(r.ctx, nil) }),
		cmtest.Go(func() (any, error) { return bound.Next(r.ctx) }),
	}
	return func(want error, text string) {
		r.t.Helper()
		for _, wait := range waits {
			checkError(r.t, errorOf(wait()), want, text)
		}
		// The end that hears first disconnects, which can overtake the other's own event.
		one, other := errorOf(ends[0]()), errorOf(ends[1]())
		if one == io.EOF {
			one, other = other, one
		}
		if checkError(r.t, one, want, text); other != io.EOF {
			checkError(r.t, other, want, text)
		}
	}
}
