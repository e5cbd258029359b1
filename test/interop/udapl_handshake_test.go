package interop_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// A datRig is a datpeer and Go, each with a listener.
type datRig struct {
	datpeer
	address string       // the datpeer's
	host    *cmtest.Host // listens, with the default choice of GID
	dialer  *scm.Adapter
}

func newDATRig(t *testing.T, settings ...string) datRig {
	device.OneKernel(t, "it tests the handshake")
	device.CheckLeaks(t)
	p := startDatpeer(t, settings...)
	return datRig{p, p.listen(), cmtest.SCM.NewHost(t), openForUDAPL(t)}
}

// nextRequest has uDAPL dial, and returns its request.
func (r datRig) nextRequest(kind string, privateData []byte) cmtest.Request {
	r.t.Helper()
	r.connect(kind, r.host.Address, privateData)
	req, err := r.host.Listener.Next(cmtest.Context(r.t))
	require.NoError(r.t, err)
	checkBytes(r.t, "the request's private data", req.PrivateData(), privateData)
	require.Equal(r.t, kind == "ud", req.IsUD())
	return req
}

func (r datRig) accept(request, reply []byte, cfg *rc.Config) *rc.Endpoint {
	r.t.Helper()
	ep, err := r.nextRequest("rc", request).Accept(cmtest.Context(r.t), reply, cfg)
	require.NoError(r.t, err)
	r.checkEvent("established", reply)
	return ep
}

// startDial dials, and returns once uDAPL has the request.
func (r datRig) startDial(d *scm.Adapter, privateData []byte, cfg *rc.Config) (wait func() (*rc.Endpoint, error)) {
	r.t.Helper()
	ctx := cmtest.Context(r.t)
	wait = cmtest.Go(func() (*rc.Endpoint, error) { return d.Dial(ctx, r.address, privateData, cfg) })
	r.checkRequest("rc", privateData)
	return wait
}

func (r datRig) dial(request, reply []byte, cfg *rc.Config) *rc.Endpoint {
	r.t.Helper()
	wait := r.startDial(r.dialer, request, cfg)
	r.do("accept %x", reply)
	ep, err := wait()
	require.NoError(r.t, err)
	checkBytes(r.t, "the reply's private data", ep.PrivateData(), reply)
	r.ask("event", "established")
	return ep
}

// roles lists the two ways to get a connection.
func (r datRig) roles() []func(request, reply []byte, cfg *rc.Config) *rc.Endpoint {
	return []func(request, reply []byte, cfg *rc.Config) *rc.Endpoint{r.accept, r.dial}
}

// checkTraffic sends a message of several packets each way.
func (r datRig) checkTraffic(ep *rc.Endpoint) {
	r.t.Helper()
	ctx, there, back, got := cmtest.Context(r.t), counting(1, 4096), counting(2, 4096), make([]byte, 4096)
	require.NoError(r.t, ep.Send(ctx, there))
	checkBytes(r.t, "the message that uDAPL got", r.ask("receive", "message"), there)
	r.do("send %x", back)
	n, err := ep.Recv(ctx, got)
	require.NoError(r.t, err)
	checkBytes(r.t, "uDAPL's message", got[:n], back)
}

func (r datRig) closeFromGo(ep *rc.Endpoint) {
	r.t.Helper()
	require.NoError(r.t, ep.Close())
	r.ask("event", "disconnected")
}

var privateDataSizes = []int{0, 1, scm.MaxPrivateData}

func TestUDAPLCarriesPrivateData(t *testing.T) {
	r := newDATRig(t)
	for _, connect := range r.roles() {
		for _, requestSize := range privateDataSizes {
			for _, replySize := range privateDataSizes {
				ep := connect(counting(1, requestSize), counting(101, replySize), nil)
				r.checkTraffic(ep)
				r.closeFromGo(ep)
			}
		}
	}
}

func TestUDAPLRejectsAndIsRejected(t *testing.T) {
	r := newDATRig(t)
	for _, size := range privateDataSizes {
		request, reason := counting(1, 20), counting(101, size)
		require.NoError(t, r.nextRequest("rc", request).Reject(reason))
		r.checkEvent("rejected", reason)

		wait := r.startDial(r.dialer, request, nil)
		r.do("reject %x", reason)
		_, err := wait()
		reject, ok := errors.AsType[*scm.RejectError](err)
		require.True(t, ok, "Dial returned %v, want the application's rejection", err)
		require.False(t, reject.ByManager, "Dial returned %v, want the application's rejection", err)
		checkBytes(t, "the rejection's private data", reject.PrivateData, reason)
	}
}

func TestUDAPLDisconnectsAfterItsLastMessage(t *testing.T) {
	r, ctx := newDATRig(t), cmtest.Context(t)
	for _, connect := range r.roles() {
		ep, last := connect(nil, nil, nil), counting(1, 10)
		r.do("send %x", last)
		r.do("disconnect")
		r.ask("event", "disconnected")
		got := make([]byte, 100)
		n, err := ep.Recv(ctx, got)
		require.NoError(t, err)
		checkBytes(t, "the last message", got[:n], last)
		checkDisconnected(ctx, t, ep)
	}

	ep := r.dial(nil, nil, nil)
	r.Kill()
	_, err := ep.Recv(ctx, nil)
	assert.ErrorIs(t, err, rc.ErrPeerLost)
}

func TestUDAPLAgreesOnTheSmallerMTU(t *testing.T) {
	const theirs uverbs.MTU = 512
	r := newDATRig(t, fmt.Sprintf("DAPL_IB_MTU=%d", theirs))
	for _, connect := range r.roles() {
		for _, ours := range []uverbs.MTU{theirs / 2, theirs * 2} {
			ep := connect(nil, nil, &rc.Config{MTU: ours})
			assert.Equal(t, min(ours, theirs), ep.Info().MTU)
			r.checkTraffic(ep)
			r.closeFromGo(ep)
		}
	}
}

// On RoCE uDAPL finishes the handshake, and then reports an error because it
// makes its address handle without a GID.
func TestUDAPLFinishesTheUDHandshake(t *testing.T) {
	r, ctx := newDATRig(t), cmtest.Context(t)
	request, reply := counting(1, scm.MaxPrivateData), counting(101, scm.MaxPrivateData)
	gid, err := r.dialer.DefaultGID()
	require.NoError(t, err)
	checkPeer := func(found *ud.Peer, ours *ud.Endpoint, privateData []byte) {
		t.Helper()
		checkBytes(t, "the peer's private data", found.PrivateData, privateData)
		a := found.Addr
		assert.Equal(t, gid.GID, a.GID())
		assert.Equal(t, uint32(cr.UDQKey), a.QKey())
		assert.NotEqual(t, ours.LocalAddr().QPN(), a.QPN())
		// uDAPL's QP has a receive posted, which shows that the address is right.
		datagram := counting(7, 100)
		require.NoError(t, ours.SendTo(ctx, datagram, found.Addr))
		checkBytes(t, "the datagram that uDAPL got", r.ask("receive", "message")[uverbs.GRHSize:], datagram)
	}

	listening, err := r.host.NewUD(nil)
	require.NoError(t, err)
	require.NoError(t, r.nextRequest("ud", request).Reject(reply))
	r.checkEvent("ud-rejected", reply)
	found, err := r.nextRequest("ud", request).AcceptUD(ctx, listening, reply)
	require.NoError(t, err)
	r.checkEvent("ud-error", reply)
	checkPeer(found, listening, request)

	dialing, err := r.dialer.NewUD(nil)
	require.NoError(t, err)
	wait := cmtest.Go(func() (*ud.Peer, error) { return r.dialer.DialUD(ctx, dialing, r.address, request) })
	r.checkRequest("ud", request)
	r.do("accept %x", reply)
	found, err = wait()
	require.NoError(t, err)
	r.checkEvent("ud-error", request)
	checkPeer(found, dialing, reply)
}

func TestDialingUDAPLFromAnotherGIDGivesAHint(t *testing.T) {
	r := newDATRig(t)
	a, err := scm.Open(r.host.Link.Name, nil)
	require.NoError(t, err)
	defer a.Close()
	wait := r.startDial(a, nil, nil)
	_, err = fmt.Fprintln(r, "accept")
	require.NoError(t, err)
	_, err = wait()
	assert.ErrorContains(t, err, "-g 0")
	assert.ErrorContains(t, err, "GIDIndex")
}
