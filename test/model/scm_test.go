package model_test

import (
	"context"
	"crypto/rand"
	"io"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// A fabric is where package scm meets uDAPL. Neither side has any setting but its device.
type fabric struct {
	name         string
	config       model.Config
	ours, theirs place
	// open makes our adapter before uDAPL starts. The default opens our device by its name.
	open func(t *testing.T) *scm.Adapter
}

func devices(layers ...model.LinkLayer) model.Config { return model.Config{Devices: layers} }

var first = place{0, 1}

// uDAPL uses GID 0, which is link-local and RoCE v1.
var roceFabrics = []fabric{
	{name: "RoCE", config: devices(model.RoCE), ours: first, theirs: first},
	{name: "RoCE between devices", config: devices(model.RoCE, model.RoCE), ours: place{1, 1}, theirs: first},
	{name: "only RoCE v1", config: roce.on(model.Config{RoCEv1Only: true}), ours: first, theirs: first},
}

// uDAPL uses LIDs and no GRH, and the model drops what has a GRH at one end only.
var infiniBandFabrics = []fabric{
	{name: "InfiniBand", config: devices(model.InfiniBand), ours: first, theirs: first},
	{name: "InfiniBand between devices", config: devices(model.InfiniBand, model.InfiniBand), ours: place{1, 1}, theirs: first},
	{
		name: "first port down", config: infiniBand.on(model.Config{TwoPorts: true}), ours: place{0, 2}, theirs: place{0, 2},
		open: func(t *testing.T) *scm.Adapter {
			require.NoError(t, model.SetPort(deviceName, 1, false))
			return openSCM(t, "")
		},
	},
	{
		name: "port of the IPoIB route", ours: place{1, 2}, theirs: place{1, 2},
		config: model.Config{Devices: []model.LinkLayer{model.InfiniBand, model.InfiniBand}, TwoPorts: true},
		open: func(t *testing.T) *scm.Adapter {
			name, port := place{1, 2}.describe(t)
			a, err := scm.OpenFor(t.Context(), net.JoinHostPort(port.Addr.String(), "7000"), nil)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, a.Close()) })
			assert.Equal(t, name, a.Device().Name())
			assert.Equal(t, 2, a.Port())
			return a
		},
	},
	{
		name: "port active after Open", config: devices(model.InfiniBand), ours: first, theirs: first,
		open: func(t *testing.T) *scm.Adapter {
			require.NoError(t, model.SetLID(deviceName, 1, 0))
			a := openSCM(t, deviceName)
			require.NoError(t, model.SetLID(deviceName, 1, 0x55))
			return a
		},
	},
	{
		name: "new LID after Open", config: devices(model.InfiniBand), ours: first, theirs: first,
		open: func(t *testing.T) *scm.Adapter {
			a := openSCM(t, deviceName)
			require.NoError(t, model.SetLID(deviceName, 1, 0x55))
			return a
		},
	},
}

func openSCM(t *testing.T, name string) *scm.Adapter {
	t.Helper()
	a, err := scm.Open(name, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

// A meeting is our adapter and uDAPL's, both listening.
type meeting struct {
	datpeer
	ctx      context.Context
	adapter  *scm.Adapter
	listener *scm.Listener
}

// meet runs the test on a new model for each fabric, and requires that no message is dropped.
func meet(t *testing.T, fabrics []fabric, test func(*testing.T, meeting)) {
	device.Logic(t)
	requireProgram(t, "dtestcm", "dapl2-utils")
	for _, f := range fabrics {
		t.Run(f.name, func(t *testing.T) {
			if !model.Enter(t, f.config) {
				return
			}
			device.CheckLeaks(t)
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			m := meeting{ctx: ctx}
			name, port := f.ours.describe(t)
			if f.open != nil {
				m.adapter = f.open(t)
			} else {
				m.adapter = openSCM(t, name)
			}
			var err error
			m.listener, err = m.adapter.Listen(net.JoinHostPort(port.Addr.String(), "7000"))
			require.NoError(t, err)
			m.datpeer = startDatpeer(t, f.theirs)
			test(t, m)
			assertNoDrops(t)
		})
	}
}

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b) // never fails
	return b
}

// whileDialing has uDAPL accept while dial runs. A dial that fails stops uDAPL, and so the test.
func whileDialing[T any](m meeting, kind string, dial func(context.Context) (T, error)) (value T) {
	ctx, cancel := context.WithCancel(m.ctx)
	var dialing sync.WaitGroup
	defer dialing.Wait()
	defer cancel()
	dialing.Go(func() {
		var err error
		value, err = dial(ctx)
		if !assert.NoError(m.t, err) {
			m.stop()
		}
	})
	m.accept(kind)
	dialing.Wait()
	require.False(m.t, m.t.Failed())
	return value
}

// converse sends several packets' worth each way, and has uDAPL disconnect.
func (m meeting) converse(ep *rc.Endpoint) {
	m.expect("event", "established")
	there, back, got := randomBytes(4096), randomBytes(4096), make([]byte, 4096)
	require.NoError(m.t, ep.Send(m.ctx, there))
	assert.Equal(m.t, there, m.expect("receive", "message"))
	m.do("send %x", back)
	n, err := ep.Recv(m.ctx, got)
	require.NoError(m.t, err)
	assert.Equal(m.t, back, got[:n])
	m.do("disconnect")
	_, err = ep.Recv(m.ctx, got)
	assert.Equal(m.t, io.EOF, err)
	assert.NoError(m.t, ep.Close())
}

func TestUDAPLDialsSCM(t *testing.T) {
	meet(t, slices.Concat(roceFabrics, infiniBandFabrics), func(t *testing.T, m meeting) {
		m.connect("rc", m.listener.Addr())
		req, err := m.listener.Next(m.ctx)
		require.NoError(t, err)
		ep, err := req.Accept(m.ctx, nil, nil)
		require.NoError(t, err)
		m.converse(ep)
	})
}

func TestSCMDialsUDAPL(t *testing.T) {
	meet(t, slices.Concat(roceFabrics, infiniBandFabrics), func(t *testing.T, m meeting) {
		m.converse(whileDialing(m, "rc", func(ctx context.Context) (*rc.Endpoint, error) { return m.adapter.Dial(ctx, m.address, nil, nil) }))
	})
}

func (m meeting) newUD() *ud.Endpoint {
	u, err := m.adapter.NewUD(nil)
	require.NoError(m.t, err)
	return u
}

// exchangeDatagrams requires one address for the peer, although its datagrams carry no GID.
func (m meeting) exchangeDatagrams(u *ud.Endpoint, peer *ud.Peer) {
	m.expect("event", "ud-established")
	there, back, got := randomBytes(200), randomBytes(200), make([]byte, 256)
	require.NoError(m.t, u.SendTo(m.ctx, there, peer.Addr))
	assert.Equal(m.t, there, m.expect("receive", "message")[uverbs.GRHSize:])
	m.do("send %x", back)
	n, from, err := u.RecvFrom(m.ctx, got)
	require.NoError(m.t, err)
	assert.Equal(m.t, back, got[:n])
	assert.Equal(m.t, peer.Addr, from)
}

func TestUDAPLDialsSCMForDatagrams(t *testing.T) {
	meet(t, infiniBandFabrics, func(t *testing.T, m meeting) {
		u := m.newUD()
		m.connect("ud", m.listener.Addr())
		req, err := m.listener.Next(m.ctx)
		require.NoError(t, err)
		peer, err := req.AcceptUD(m.ctx, u, nil)
		require.NoError(t, err)
		m.exchangeDatagrams(u, peer)
	})
}

func TestSCMDialsUDAPLForDatagrams(t *testing.T) {
	meet(t, infiniBandFabrics, func(t *testing.T, m meeting) {
		u := m.newUD()
		m.exchangeDatagrams(u, whileDialing(m, "ud", func(ctx context.Context) (*ud.Peer, error) { return m.adapter.DialUD(ctx, u, m.address, nil) }))
	})
}
