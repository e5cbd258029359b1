package paths_test

import (
	"errors"
	"net"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

// works checks that a device chooses gid by itself, and reaches it with RC and UD. On an
// interface with no MAC address, cma must say that it cannot.
func works(t *testing.T, m cmtest.Manager, name, gid string) {
	t.Helper()
	a := open(t, m, name, gid)
	source, err := a.DefaultGID()
	require.NoError(t, err)
	require.Equal(t, gid, source.GID.String())
	if link, err := net.InterfaceByIndex(source.Ifindex); assert.NoError(t, err) && link.HardwareAddr == nil && m.Name == "cma" {
		dialErr, _ := refused(t, a, a, "localhost")
		cmtest.WantError(t, dialErr, errors.ErrUnsupported, "rdma_cm needs an Ethernet interface", link.Name)
		return
	}
	info, _ := connect(t, a, a, "localhost")
	assert.Equal(t, gid, info.Path.GID.String())
	u := newUD(t, a)
	assert.Equal(t, gid, datagram(t, u, u, u.LocalAddr(), u.MaxPayload()))
}

func TestSoftRoCEOnLoopback(t *testing.T) {
	shared := rxe.RequireGuest(t)
	addDevice(t, "rxe_lo", "lo")
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		works(t, m, "rxe_lo", "127.0.0.1")
		works(t, m, shared.Name, shared.Addr.String())
	})
	assert.Equal(t, "rxe_lo", deviceFor(t, "localhost"))
	assert.Equal(t, shared.Name, deviceFor(t, shared.Addr.String()), "a local address is routed through lo")
}

func TestSoftRoCEOnATunnel(t *testing.T) {
	device.OneKernel(t, logic)
	rxe.RequireGuest(t)
	require.NoError(t, exec.Command("modprobe", "tun").Run())
	// It has a carrier while its queue is open, and goes with it.
	tunnel := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: "tun0"}, Mode: netlink.TUNTAP_MODE_TUN, Queues: 1, NonPersist: true}
	require.NoError(t, netlink.LinkAdd(tunnel))
	t.Cleanup(func() { assert.NoError(t, tunnel.Fds[0].Close()) })
	ip(t, "link set tun0 up", "addr add 10.9.0.1/24 dev tun0")
	addDevice(t, "tunnel", "tun0")
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) { works(t, m, "tunnel", "10.9.0.1") })
}

func TestInterfacesOfOtherKinds(t *testing.T) {
	device.OneKernel(t, logic)
	const port = "link add p0 up type dummy"
	for name, c := range map[string]struct {
		before, after []string // the device is added on p0 in between
		undo          string
	}{
		"a new MAC": {before: []string{port},
			after: []string{"link set p0 address 02:00:00:00:09:01", "addr add 10.9.0.1/24 dev p0"}},
		"no link-local address": {before: []string{"link add p0 type dummy", "link set p0 addrgenmode none", "link set p0 up"},
			after: []string{"addr add 10.9.0.1/24 dev p0"}},
		"a macvlan": {before: []string{port},
			after: []string{"link add link p0 name upper up type macvlan mode bridge", "addr add 10.9.0.1/24 dev upper"}},
		"a bridge": {before: []string{port}, undo: "link del upper",
			after: []string{"link add upper up type bridge", "link set p0 master upper", "addr add 10.9.0.1/24 dev upper"}},
		"a bond": {before: []string{"link add p0 type dummy"}, undo: "link del upper",
			after: []string{"link add upper up type bond mode active-backup", "link set p0 master upper", "addr add 10.9.0.1/24 dev upper"}},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "a macvlan" {
				device.OnlyFull(t, "the kernel takes seconds to make and remove each")
			}
			rxe.RequireGuest(t)
			change(t, "link del p0", c.before...)
			addDevice(t, "stacked", "p0")
			change(t, c.undo, c.after...)
			cmtest.Each(t, func(t *testing.T, m cmtest.Manager) { works(t, m, "stacked", "10.9.0.1") })
			assert.Equal(t, "stacked", deviceFor(t, "10.9.0.2"))
		})
	}
}
