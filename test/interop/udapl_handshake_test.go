package interop_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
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
	rxe.CheckLeaks(t)
	p := startDatpeer(t, settings...)
	return datRig{p, p.listen(), cmtest.SCM.NewHost(t), openForUDAPL(t)}
}

// nextRequest has uDAPL dial, and returns its request.
func (r datRig) nextRequest(kind string, privateData []byte) cmtest.Request {
	r.t.Helper()
	r.connect(kind, r.host.Address, privateData)
	req, err := r.host.Listener.Next(cmtest.Context(r.t))
	cmtest.Check(r.t, err)
	checkBytes(r.t, "the request's private data", req.PrivateData(), privateData)
	if req.IsUD() != (kind == "ud") {
		r.t.Fatalf("IsUD is %v for a request for %s", req.IsUD(), kind)
	}
	return req
}

func (r datRig) accept(request, reply []byte, cfg *rc.Config) *rc.Endpoint {
	r.t.Helper()
	ep, err := r.nextRequest("rc", request).Accept(cmtest.Context(r.t), reply, cfg)
	cmtest.Check(r.t, err)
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
	cmtest.Check(r.t, err)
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
	cmtest.Check(r.t, ep.Send(ctx, there))
	checkBytes(r.t, "the message that uDAPL got", r.ask("receive", "message"), there)
	r.do("send %x", back)
	n, err := ep.Recv(ctx, got)
	cmtest.Check(r.t, err)
	checkBytes(r.t, "uDAPL's message", got[:n], back)
}

func (r datRig) closeFromGo(ep *rc.Endpoint) {
	r.t.Helper()
	cmtest.Check(r.t, ep.Close())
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
		cmtest.Check(t, r.nextRequest("rc", request).Reject(reason))
		r.checkEvent("rejected", reason)

		wait := r.startDial(r.dialer, request, nil)
		r.do("reject %x", reason)
		_, err := wait()
		reject, ok := errors.AsType[*scm.RejectError](err)
		if !ok || reject.ByManager {
			t.Fatalf("Dial returned %v, want the application's rejection", err)
		}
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
		cmtest.Check(t, err)
		checkBytes(t, "the last message", got[:n], last)
		checkDisconnected(ctx, t, ep)
	}

	ep := r.dial(nil, nil, nil)
	r.Kill()
	if _, err := ep.Recv(ctx, nil); !errors.Is(err, rc.ErrPeerLost) {
		t.Errorf("Recv returned %v after uDAPL was killed, want rc.ErrPeerLost", err)
	}
}

func TestUDAPLAgreesOnTheSmallerMTU(t *testing.T) {
	const theirs uverbs.MTU = 512
	r := newDATRig(t, fmt.Sprintf("DAPL_IB_MTU=%d", theirs))
	for _, connect := range r.roles() {
		for _, ours := range []uverbs.MTU{theirs / 2, theirs * 2} {
			ep := connect(nil, nil, &rc.Config{MTU: ours})
			if got := ep.Info().MTU; got != min(ours, theirs) {
				t.Errorf("MTUs of %d here and %d in uDAPL gave %d", ours, theirs, got)
			}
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
	cmtest.Check(t, err)
	checkPeer := func(found *ud.Peer, ours *ud.Endpoint, privateData []byte) {
		t.Helper()
		checkBytes(t, "the peer's private data", found.PrivateData, privateData)
		if a := found.Addr; a.GID() != gid.GID || a.QKey() != cr.UDQKey || a.QPN() == ours.LocalAddr().QPN() {
			t.Errorf("the peer is %v, want another QP on %v", a, gid.GID)
		}
		// uDAPL's QP has a receive posted, which shows that the address is right.
		datagram := counting(7, 100)
		cmtest.Check(t, ours.SendTo(ctx, datagram, found.Addr))
		checkBytes(t, "the datagram that uDAPL got", r.ask("receive", "message")[uverbs.GRHSize:], datagram)
	}

	listening, err := r.host.NewUD(nil)
	cmtest.Check(t, err)
	cmtest.Check(t, r.nextRequest("ud", request).Reject(reply))
	r.checkEvent("ud-rejected", reply)
	found, err := r.nextRequest("ud", request).AcceptUD(ctx, listening, reply)
	cmtest.Check(t, err)
	r.checkEvent("ud-error", reply)
	checkPeer(found, listening, request)

	dialing, err := r.dialer.NewUD(nil)
	cmtest.Check(t, err)
	wait := cmtest.Go(func() (*ud.Peer, error) { return r.dialer.DialUD(ctx, dialing, r.address, request) })
	r.checkRequest("ud", request)
	r.do("accept %x", reply)
	found, err = wait()
	cmtest.Check(t, err)
	r.checkEvent("ud-error", request)
	checkPeer(found, dialing, reply)
}

func TestDialingUDAPLFromAnotherGIDGivesAHint(t *testing.T) {
	r := newDATRig(t)
	a, err := scm.Open(r.host.Link.Name, nil)
	cmtest.Check(t, err)
	defer a.Close()
	wait := r.startDial(a, nil, nil)
	_, err = fmt.Fprintln(r, "accept")
	cmtest.Check(t, err)
	if _, err := wait(); err == nil || !strings.Contains(err.Error(), "-g 0") || !strings.Contains(err.Error(), "GIDIndex") {
		t.Errorf("Dial returned %v, want a hint at GID index 0", err)
	}
}
