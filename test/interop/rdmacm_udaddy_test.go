package interop_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
	require.NoError(r.t, err)
	return u, r.start(role, r.host, "-C", strconv.Itoa(udaddyCount), "-S", strconv.Itoa(udaddySize))
}

func (r *rdmacmRig) sendUdaddy(u *ud.Endpoint, to ud.Addr) {
	for range udaddyCount {
		require.NoError(r.t, u.SendToImm(r.ctx, make([]byte, udaddySize), to, u.LocalAddr().QPN()))
	}
}

// recvUdaddy returns the sender.
func (r *rdmacmRig) recvUdaddy(u *ud.Endpoint) (from ud.Addr) {
	for range udaddyCount {
		m, err := u.RecvMessage(r.ctx, make([]byte, 2*udaddySize))
		from = m.From
		require.NoError(r.t, err)
		require.Equal(r.t, udaddySize, m.Len)
		require.True(r.t, m.HasImm, "received %+v: %v", m, err)
		require.Equal(r.t, from.QPN(), m.Imm)
	}
	return from
}

func TestUdaddyDialsGo(t *testing.T) {
	r := newRdmacmRig(t, "udaddy", udaddyPort, false)
	u, finish := r.startUdaddy("-s")
	peer, err := r.next().AcceptUD(r.ctx, u, nil)
	require.NoError(t, err)
	from := r.recvUdaddy(u)
	assert.Equal(t, from.WithQPN(0), peer.Addr)
	r.sendUdaddy(u, from)
	finish("data transfers complete", "return status 0")
}

func TestGoDialsUdaddy(t *testing.T) {
	r := newRdmacmRig(t, "udaddy", udaddyPort, false)
	require.NoError(t, r.listener.Close())
	u, finish := r.startUdaddy("-b")
	peer := dialOnceListening(r, func(address string) (*ud.Peer, error) { return r.DialUD(r.ctx, u, address, nil) })
	r.sendUdaddy(u, peer.Addr)
	assert.Equal(t, peer.Addr, r.recvUdaddy(u))
	finish("data transfers complete", "return status 0")
}
