package ucm

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/dtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/ud"
)

// A rig is an adapter that listens, and uDAPL's provider on the same link.
type rig struct {
	*ucm.Adapter
	t        *testing.T
	ctx      context.Context
	provider dtest.Provider
	listener *ucm.Listener
	addr     ucm.Addr
	// ours is the listener as uDAPL is told of it.
	ours dtest.Address
}

func newRig(t *testing.T, p dtest.Provider, port uint16) *rig {
	r := &rig{Adapter: open(t, p.Link.Name), t: t, ctx: cmtest.Context(t), provider: p}
	var err error
	r.listener, err = r.Listen(netip.AddrPortFrom(p.Link.Addr, port).String())
	require.NoError(t, err)
	r.addr = r.listener.Addr().(ucm.Addr)
	r.ours = dtest.Address{LID: r.addr.LID(), QPN: r.addr.QPN()}
	if gid := r.addr.GID(); !device.OnModel() {
		r.ours.LID = binary.BigEndian.Uint16(gid[14:]) & 0x7fff // as the shim makes it up
	}
	return r
}

// literal returns the address of a program on the rig's own port.
func (r *rig) literal(theirs dtest.Address, qualifier int) string {
	return fmt.Sprintf("%v/%d/%d", netip.AddrPortFrom(r.addr.GID().Addr(), uint16(qualifier)), theirs.QPN, theirs.LID)
}

func (r *rig) next() *ucm.Request {
	req, err := r.listener.Next(r.ctx)
	require.NoError(r.t, err)
	return req
}

func newProvider(t *testing.T) dtest.Provider {
	// uDAPL warns of every repeated message, which a loaded machine brings about. Errors stay on.
	p := dtest.Provider{Name: "ucm", Link: device.Require(t), Env: []string{"DAPL_DBG_TYPE=1"}}
	if !device.OnModel() {
		shim := os.Getenv(shimVariable)
		require.True(t, filepath.IsAbs(shim), "the shim was not built: %s", shim)
		// dtestcm asks for datagrams of 2048 bytes.
		p.Link, p.Env = rxe.NewLink(t, &rxe.LinkConfig{MTU: 4200}).Link, append(p.Env, "LD_PRELOAD="+shim)
	}
	return p
}

// The pairs run side by side, since dtestx sleeps for six seconds.
func TestUDAPLsProgramsInBothRoles(t *testing.T) {
	device.OneKernel(t, "it tests the handshake")
	p := newProvider(t)
	device.CheckLeaks(t)
	var running sync.WaitGroup
	defer running.Wait()
	run := func(name string, test func(*testing.T)) { running.Go(func() { t.Run(name, test) }) }
	run("dtestx dials", func(t *testing.T) {
		// Both listen on one port number.
		t.Run("UD", func(t *testing.T) { newRig(t, p, dtest.XServerQualifier).playDtestxUD(true) })
		t.Run("RC", func(t *testing.T) { newRig(t, p, dtest.XServerQualifier).serveDtestx() })
	})
	run("dtestx listens/RC", func(t *testing.T) { newRig(t, p, 0).dialDtestx() })
	run("dtestx listens/UD", func(t *testing.T) { newRig(t, p, dtest.XClientQualifier).playDtestxUD(false) })
	run("dtestcm", func(t *testing.T) {
		n := cmtest.Rounds(10, 200, 200)
		for name, isUD := range map[string]bool{"RC": false, "UD": true} {
			t.Run("dials/"+name, func(t *testing.T) { newRig(t, p, 0).serveDtestcm(n, isUD) })
			t.Run("listens/"+name, func(t *testing.T) { newRig(t, p, 0).dialDtestcm(n, isUD) })
		}
	})
}

// The shim loses one message of uDAPL's. Its request is left out, which it may never repeat.
func TestUDAPLsLostMessagesAreMadeUpFor(t *testing.T) {
	device.OnlyRXE(t, "the shim loses the messages")
	device.OnlyFull(t, "internal/exchange loses each message too")
	p := newProvider(t)
	device.CheckLeaks(t)
	var running sync.WaitGroup
	defer running.Wait()
	for name, op := range map[string]dcm.Op{"REP": dcm.OpReply, "RTU": dcm.OpReady, "DREQ": dcm.OpDisconnect, "DREP": dcm.OpDisconnected} {
		running.Go(func() {
			t.Run(name, func(t *testing.T) {
				r := newRig(t, p, 0)
				r.provider.Env = append([]string{fmt.Sprintf("UCMSHIM_DROP=%d:1", op)}, p.Env...)
				if op == dcm.OpReady || op == dcm.OpDisconnect {
					r.serveDtestcm(2, false)
				} else {
					r.dialDtestcm(2, false)
				}
				if op != dcm.OpDisconnect { // which uDAPL repeats
					assert.NotZero(t, r.Stats().HandshakeMessagesRepeated)
				}
			})
		})
	}
}

// Each request of dtestcm has 48 bytes that count from 1, and each reply 48 that count from 2.
func dtestcmData(first byte) []byte {
	data := make([]byte, 48)
	for i := range data {
		data[i] = first + byte(i)
	}
	return data
}

var small = &rc.Config{MaxMessage: 64, ProbeTimeout: cmtest.Patience}

func dtestcmArgs(n, qualifier int, isUD bool) []string {
	args := []string{"-w", "-c", strconv.Itoa(n), "-p", strconv.Itoa(qualifier)}
	if isUD {
		return append(args, "-u")
	}
	return args
}

// dtestcm's client makes all its connections and then disconnects them.
func (r *rig) serveDtestcm(n int, isUD bool) {
	t := r.t
	u, err := r.NewUD(nil)
	require.NoError(t, err)
	d, _ := r.provider.StartClient(t, "dtestcm", r.ours, dtestcmArgs(n, r.addr.Port(), isUD)...)
	var endpoints []*rc.Endpoint
	for range n {
		req := r.next()
		require.Equal(t, isUD, req.IsUD())
		require.Equal(t, dtestcmData(1), req.PrivateData())
		if isUD {
			require.NoError(t, errOf(req.AcceptUD(r.ctx, u, dtestcmData(2))))
			continue
		}
		ep, err := req.Accept(r.ctx, dtestcmData(2), small)
		require.NoError(t, err)
		endpoints = append(endpoints, ep)
	}
	for _, ep := range endpoints {
		require.Same(t, io.EOF, errOf(ep.Recv(r.ctx, nil)))
	}
	d.CheckEnd(fmt.Sprintf("ALL %d CONNECTED on Client!", n), "DAPL Connection Test Complete.")
	assert.Equal(t, n, len(endpoints)+u.Stats().Peers)
}

func (r *rig) dialDtestcm(n int, isUD bool) {
	const qualifier = 21000
	t := r.t
	u, err := r.NewUD(nil)
	require.NoError(t, err)
	d, theirs := r.provider.StartServer(t, "dtestcm", r.ours, dtestcmArgs(n, qualifier, isUD)...)
	assert.ErrorIs(t, errOf(r.Dial(r.ctx, r.literal(theirs, qualifier+1), nil, small)), syscall.ECONNREFUSED)
	var endpoints []*rc.Endpoint
	for range n {
		if isUD {
			peer, err := r.DialUD(r.ctx, u, r.literal(theirs, qualifier), dtestcmData(1))
			require.NoError(t, err)
			require.Equal(t, dtestcmData(2), peer.PrivateData)
			continue
		}
		ep, err := r.Dial(r.ctx, r.literal(theirs, qualifier), dtestcmData(1), small)
		require.NoError(t, err)
		require.Equal(t, dtestcmData(2), ep.PrivateData())
		endpoints = append(endpoints, ep)
	}
	// It takes any event for an established connection, so ask each QP.
	d.Await(fmt.Sprintf("ALL %d CONNECTED on Server!", n))
	for i, ep := range endpoints {
		require.NoError(t, ep.Probe(r.ctx))
		if i%2 == 1 {
			ep.Abort(nil) // which uDAPL must take for a disconnect too
		}
		require.NoError(t, ep.Close())
	}
	d.CheckEnd("DAPL Connection Test Complete.")
}

func (r *rig) serveDtestx() {
	d, _ := r.provider.StartClient(r.t, "dtestx", r.ours, "-v")
	req := r.next()
	require.Equal(r.t, dtest.XPrivateData, req.PrivateData())
	ep, err := req.Accept(r.ctx, dtest.XPrivateData, nil)
	require.NoError(r.t, err)
	d.PlayX(r.ctx, ep, dtest.XServer, dtest.XClient)
}

func (r *rig) dialDtestx() {
	d, theirs := r.provider.StartServer(r.t, "dtestx", r.ours, "-v")
	d.Await("dat_psp_create success")
	ep, err := r.Dial(r.ctx, r.literal(theirs, dtest.XServerQualifier), dtest.XPrivateData, nil)
	require.NoError(r.t, err)
	require.Equal(r.t, dtest.XPrivateData, ep.PrivateData())
	d.PlayX(r.ctx, ep, dtest.XClient, dtest.XServer)
}

// In dtestx's UD test each side dials the other four times, and then sends it four datagrams of 16
// bytes.
func (r *rig) playDtestxUD(asServer bool) {
	const times = 4
	t := r.t
	u, err := r.NewUD(nil)
	require.NoError(t, err)
	var d *dtest.Program
	var theirs dtest.Address
	qualifier := dtest.XServerQualifier
	if asServer {
		d, theirs = r.provider.StartClient(t, "dtestx", r.ours, "-v", "-u", "-c")
		qualifier = dtest.XClientQualifier
	} else {
		d, theirs = r.provider.StartServer(t, "dtestx", r.ours, "-v", "-u")
	}
	d.Await("dat_psp_create success")
	accepted := cmtest.Go(func() (n int, err error) {
		for ; n < times && err == nil; n++ {
			var req *ucm.Request
			if req, err = r.listener.Next(r.ctx); err == nil {
				_, err = req.AcceptUD(r.ctx, u, req.PrivateData())
			}
		}
		return n, err
	})
	var peer *ud.Peer
	for range times {
		peer, err = r.DialUD(r.ctx, u, r.literal(theirs, qualifier), dtest.XPrivateData)
		require.NoError(t, err)
		require.Equal(t, dtest.XPrivateData, peer.PrivateData)
	}
	require.NoError(t, errOf(accepted()))

	for range times {
		n, from, err := u.RecvFrom(r.ctx, make([]byte, 100))
		require.NoError(t, err)
		assert.Equal(t, 16, n)
		assert.Equal(t, []uint32{peer.Addr.QPN(), uint32(peer.Addr.LID())}, []uint32{from.QPN(), uint32(from.LID())})
	}
	for range times {
		require.NoError(t, u.SendTo(r.ctx, []byte("0123456789abcdef"), peer.Addr))
	}
	d.CheckEnd("r_key_ctx=63646566,va=3031323334353637", "UD test PASSED")
}
