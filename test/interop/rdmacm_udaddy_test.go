package interop_test

import (
	"strconv"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/ud"
)

// The client sends its datagrams, each with its QPN as immediate data, and then
// the server sends as many to that QPN.
const (
	udaddyCount = 10
	udaddySize  = 500
	udaddyPort  = "7174" // it has no option for another
)

func (r *rdmacmRig) startUdaddy(role string) (u *ud.Endpoint, finish func(...string)) {
	u, err := r.NewUD(nil)
	cmtest.Check(r.t, err)
	return u, r.start(role, r.host, "-C", strconv.Itoa(udaddyCount), "-S", strconv.Itoa(udaddySize))
}

func (r *rdmacmRig) sendUdaddy(u *ud.Endpoint, to ud.Addr) {
	for range udaddyCount {
		cmtest.Check(r.t, u.SendToImm(r.ctx, make([]byte, udaddySize), to, u.LocalAddr().QPN()))
	}
}

// recvUdaddy returns the sender.
func (r *rdmacmRig) recvUdaddy(u *ud.Endpoint) (from ud.Addr) {
	for range udaddyCount {
		m, err := u.RecvMessage(r.ctx, make([]byte, 2*udaddySize))
		if from = m.From; err != nil || m.Len != udaddySize || !m.HasImm || m.Imm != from.QPN() {
			r.t.Fatalf("received %+v: %v", m, err)
		}
	}
	return from
}

func TestUdaddyDialsGo(t *testing.T) {
	r := newRdmacmRig(t, "udaddy", udaddyPort, false)
	u, finish := r.startUdaddy("-s")
	peer, err := r.next().AcceptUD(r.ctx, u, nil)
	cmtest.Check(t, err)
	from := r.recvUdaddy(u)
	if peer.Addr != from.WithQPN(0) {
		t.Errorf("AcceptUD found %v, and the datagrams came from %v", peer.Addr, from)
	}
	r.sendUdaddy(u, from)
	finish("data transfers complete", "return status 0")
}

func TestGoDialsUdaddy(t *testing.T) {
	r := newRdmacmRig(t, "udaddy", udaddyPort, false)
	cmtest.Check(t, r.listener.Close())
	u, finish := r.startUdaddy("-b")
	peer := dialOnceListening(r, func(address string) (*ud.Peer, error) { return r.DialUD(r.ctx, u, address, nil) })
	r.sendUdaddy(u, peer.Addr)
	if from := r.recvUdaddy(u); from != peer.Addr {
		t.Errorf("DialUD found %v, and the replies came from %v", peer.Addr, from)
	}
	finish("data transfers complete", "return status 0")
}
