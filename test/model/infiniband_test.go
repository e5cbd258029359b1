package model_test

import (
	"io"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// onSubnet runs the test for each manager that the model can serve, with two InfiniBand
// devices, and requires that no message is dropped.
func onSubnet(t *testing.T, config model.Config, test func(*testing.T, cmtest.Manager)) {
	device.Logic(t)
	config.Devices = []model.LinkLayer{model.InfiniBand, model.InfiniBand}
	for _, m := range cmtest.Managers {
		if m.OnlyRXE != "" {
			continue
		}
		t.Run(m.Name, func(t *testing.T) {
			if model.Enter(t, config) {
				device.CheckLeaks(t)
				test(t, m)
				assertNoDrops(t)
			}
		})
	}
}

// host opens the place's device, and listens on its IPoIB address.
func (p place) host(t *testing.T, m cmtest.Manager) *cmtest.Host {
	t.Helper()
	name, port := p.describe(t)
	return m.NewHostOn(t, device.Link{Name: name, Addr: port.Addr}, port.Addr, cmtest.Options{})
}

// talk passes a message, a datagram and a stream's bytes each way, and returns the paths of the
// dialer and of the listener.
func talk(t *testing.T, dialer, listener *cmtest.Host) (there, back uverbs.Path) {
	t.Helper()
	ctx, sent, got := cmtest.Context(t), randomBytes(4096), make([]byte, 4096)
	check := func(n int, err error) {
		t.Helper()
		require.NoError(t, err)
		assert.Equal(t, sent, got[:n])
		clear(got)
	}
	both := *listener
	both.Adapter = dialer.Adapter

	a, b := both.Pair(t, nil, nil)
	assert.EqualValues(t, 4096, a.Info().MTU)
	for from, to := range map[*rc.Endpoint]*rc.Endpoint{a: b, b: a} {
		require.NoError(t, from.Send(ctx, sent))
		check(to.Recv(ctx, got))
	}

	newUD := func(h *cmtest.Host) *ud.Endpoint {
		u, err := h.NewUD(nil)
		require.NoError(t, err)
		return u
	}
	u, v := newUD(dialer), newUD(listener)
	foundV, foundU := both.Introduce(t, u, v)
	require.NoError(t, u.SendTo(ctx, sent, foundV.Addr))
	n, from, err := v.RecvFrom(ctx, got)
	check(n, err)
	assert.Equal(t, foundU.Addr, from)
	require.NoError(t, v.SendTo(ctx, sent, from))
	n, from, err = u.RecvFrom(ctx, got)
	check(n, err)
	assert.Equal(t, foundV.Addr, from)

	l, err := listener.ListenStream(cmtest.AnyPort(listener.Link.Addr), nil)
	require.NoError(t, err)
	go cmtest.EchoStreams(l)
	conn, err := dialer.DialStream(ctx, l.Addr().String(), nil)
	require.NoError(t, err)
	_, err = conn.Write(sent)
	require.NoError(t, err)
	check(io.ReadFull(conn, got))
	return a.Info().Path, b.Info().Path
}

func lidOf(t *testing.T, h *cmtest.Host) uint16 {
	t.Helper()
	port, err := h.Device().Port(h.Port())
	require.NoError(t, err)
	return port.LID
}

func TestAPathWithinASubnetHasLIDsAndNoGRH(t *testing.T) {
	onSubnet(t, model.Config{}, func(t *testing.T, m cmtest.Manager) {
		a, b := first.host(t, m), place{1, 1}.host(t, m)
		there, back := talk(t, a, b)
		assert.Equal(t, uverbs.Path{Port: 1, LID: lidOf(t, b)}, there)
		assert.Equal(t, uverbs.Path{Port: 1, LID: lidOf(t, a)}, back)
	})
}

func TestAVirtualFunctionsPathHasAGRH(t *testing.T) {
	onSubnet(t, model.Config{VirtualFunction: true}, func(t *testing.T, m cmtest.Manager) {
		a, b := first.host(t, m), place{1, 1}.host(t, m)
		there, back := talk(t, a, b)
		for to, path := range map[*cmtest.Host]uverbs.Path{b: there, a: back} {
			entry, err := to.DefaultGID()
			require.NoError(t, err)
			assert.Equal(t, uverbs.Path{Port: 1, LID: lidOf(t, to), GID: entry.GID}, path)
		}
	})
}

func TestASecondPortReachesAFirst(t *testing.T) {
	onSubnet(t, model.Config{TwoPorts: true}, func(t *testing.T, m cmtest.Manager) {
		require.NoError(t, model.SetPort(deviceName, 1, false))
		a, b := place{0, 2}.host(t, m), place{1, 1}.host(t, m)
		there, back := talk(t, a, b)
		assert.Equal(t, uverbs.Path{Port: 2, LID: lidOf(t, b)}, there)
		assert.Equal(t, uverbs.Path{Port: 1, LID: lidOf(t, a)}, back)
		talk(t, b, a)
	})
}

func TestAPortServesOnceItsSubnetManagerHasMadeItActive(t *testing.T) {
	onSubnet(t, model.Config{}, func(t *testing.T, m cmtest.Manager) {
		require.NoError(t, model.SetLID(deviceName, 1, 0))
		a, b := first.host(t, m), place{1, 1}.host(t, m)
		_, err := a.Dial(t.Context(), b.Address, nil, nil)
		cmtest.WantError(t, err, uverbs.ErrPortDown, "INIT", "subnet manager")
		assert.NotContains(t, err.Error(), "cable")

		require.NoError(t, model.SetLID(deviceName, 1, 0x55))
		_, back := talk(t, a, b)
		assert.EqualValues(t, 0x55, back.LID)
		a.Address = cmtest.HostPort(a.Address) // ucm's literal form had no LID yet
		there, _ := talk(t, b, a)
		assert.EqualValues(t, 0x55, there.LID)
	})
}

func TestAnEmptyGIDSlotIsNoGID(t *testing.T) {
	device.Logic(t)
	if !model.Enter(t, infiniBand.on(model.Config{})) {
		return
	}
	entries, err := openSCM(t, deviceName).Device().GIDs(1)
	require.NoError(t, err)
	require.Len(t, entries, 1)
	assert.NotEqual(t, netip.MustParseAddr("fe80::"), entries[0].GID.Addr())
	_, err = scm.Open(deviceName, &scm.Config{GIDIndex: new(1)})
	cmtest.WantError(t, err, uverbs.ErrNoGID, "at index 1", entries[0].GID.String())
}
