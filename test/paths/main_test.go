// Package paths_test checks the choice of device, GID and MTU on networks with VLANs,
// routing rules and several devices. Two devices on the ends of a veth pair stand for two hosts.
package paths_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

func TestMain(m *testing.M) { rxe.Main(m) }

const logic = "it tests this module's logic"

// ip runs commands of ip(8), one to a line.
func ip(t *testing.T, lines ...string) {
	t.Helper()
	cmd := exec.Command("ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(lines, "\n"))
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
}

// change runs commands of ip(8) now, and undo when the test ends.
func change(t *testing.T, undo string, lines ...string) {
	t.Helper()
	ip(t, lines...)
	t.Cleanup(func() { ip(t, undo) })
}

// addDevice adds a soft-RoCE device until the test ends.
func addDevice(t *testing.T, name, netdev string) {
	t.Helper()
	rxe.RequireGuest(t)
	require.NoError(t, netlink.RdmaLinkAdd(name, "rxe", netdev))
	t.Cleanup(func() { assert.NoError(t, netlink.RdmaLinkDel(name)) })
}

// twoHosts makes the device srv on s0 and cli on c0, and runs lines. Table 500 is asked before
// the local one, so that its routes lead from one host's address to the other's over the pair.
func twoHosts(t *testing.T, mtu string, lines ...string) {
	t.Helper()
	rxe.RequireGuest(t)
	for file, value := range map[string]string{
		"ipv4/conf/default/accept_local": "1", "ipv4/conf/default/arp_ignore": "1", "ipv6/conf/default/accept_dad": "0",
		"ipv4/tcp_l3mdev_accept": "1",
	} {
		file = "/proc/sys/net/" + file
		before, err := os.ReadFile(file)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(file, []byte(value), 0))
		t.Cleanup(func() { assert.NoError(t, os.WriteFile(file, before, 0)) })
	}
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		rule := func(priority, table int, iif string) *netlink.Rule {
			r := netlink.NewRule()
			r.Family, r.Priority, r.Table, r.IifName = family, priority, table, iif
			return r
		}
		first, later, across := rule(0, unix.RT_TABLE_LOCAL, ""), rule(2000, unix.RT_TABLE_LOCAL, ""), rule(500, 500, "lo")
		require.NoError(t, errors.Join(netlink.RuleAdd(later), netlink.RuleDel(first), netlink.RuleAdd(across)))
		t.Cleanup(func() {
			assert.NoError(t, errors.Join(netlink.RuleAdd(first), netlink.RuleDel(later), netlink.RuleDel(across)))
		})
	}
	change(t, "link del s0", "link add s0 mtu "+mtu+" up type veth peer name c0 mtu "+mtu, "link set c0 up")
	addDevice(t, "srv", "s0")
	addDevice(t, "cli", "c0")
	ip(t, lines...)
	device.CheckLeaks(t)
}

// vlan returns the commands that put srv at 10.ID.0.1 and cli at 10.ID.0.2, with their MTUs.
func vlan(id, serverMTU, clientMTU string) string {
	return strings.NewReplacer("ID", id, "SMTU", serverMTU, "CMTU", clientMTU).Replace(`link add link s0 name s0.ID mtu SMTU up type vlan id ID
link add link c0 name c0.ID mtu CMTU up type vlan id ID
addr add 10.ID.0.1/24 dev s0.ID
addr add 10.ID.0.2/24 dev c0.ID
route add 10.ID.0.1 dev c0.ID src 10.ID.0.2 table 500
route add 10.ID.0.2 dev s0.ID src 10.ID.0.1 table 500`)
}

// eachWithSocket runs test for the managers whose handshake may travel by another network.
func eachWithSocket(t *testing.T, test func(t *testing.T, m cmtest.Manager)) {
	for _, m := range []cmtest.Manager{cmtest.SCM, cmtest.UCM} {
		t.Run(m.Name, func(t *testing.T) { test(t, m) })
	}
}

// open returns an adapter of the manager, once the device has those GIDs. The kernel adds them in the background.
func open(t *testing.T, m cmtest.Manager, name string, gids ...string) cmtest.Adapter {
	t.Helper()
	a, err := m.Open(name, cmtest.Options{HandshakeTimeout: cmtest.Patience})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	for _, gid := range gids {
		cmtest.Eventually(t, name+" has the GID "+gid, func() bool {
			entries, err := a.Device().GIDs(1)
			require.NoError(t, err)
			return slices.ContainsFunc(entries, func(e uverbs.GIDEntry) bool { return e.GID.String() == gid })
		})
	}
	return a
}

// at returns a listener's address with another host.
func at(host string, listener net.Addr) string {
	_, port, _ := net.SplitHostPort(cmtest.HostPort(listener.String()))
	return net.JoinHostPort(host, port)
}

// listen listens on all addresses until the adapter closes.
func listen(t *testing.T, a cmtest.Adapter) cmtest.Listener {
	t.Helper()
	l, err := a.Listen(":0")
	require.NoError(t, err)
	return l
}

// connect dials the server by way of host, and sends several packets each way.
func connect(t *testing.T, client, server cmtest.Adapter, host string) (dialer, accepted rc.Info) {
	t.Helper()
	ctx, l, cfg := cmtest.Context(t), listen(t, server), &rc.Config{MaxMessage: 9000}
	accepting := cmtest.Go(func() (*rc.Endpoint, error) {
		req, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		return req.Accept(ctx, nil, cfg)
	})
	a, err := client.Dial(ctx, at(host, l.Addr()), nil, cfg)
	require.NoError(t, err)
	b, err := accepting()
	require.NoError(t, err)
	message, got := bytes.Repeat([]byte("nine byte"), 1000), make([]byte, cfg.MaxMessage)
	for from, to := range map[*rc.Endpoint]*rc.Endpoint{a: b, b: a} {
		require.NoError(t, from.Send(ctx, message))
		n, err := to.Recv(ctx, got)
		require.NoError(t, err)
		assert.Equal(t, message, got[:n])
	}
	dialer, accepted = a.Info(), b.Info()
	assert.Equal(t, dialer.MTU, accepted.MTU)
	require.NoError(t, errors.Join(a.Close(), b.Close()))
	return dialer, accepted
}

// refused dials the server by way of host, which must fail, and returns the error of each end.
func refused(t *testing.T, client, server cmtest.Adapter, host string) (dialErr, acceptErr error) {
	t.Helper()
	ctx, l := cmtest.Context(t), listen(t, server)
	accepting := cmtest.Go(func() (*rc.Endpoint, error) {
		req, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		return req.Accept(ctx, nil, nil)
	})
	_, dialErr = client.Dial(ctx, at(host, l.Addr()), nil, nil)
	require.Error(t, dialErr)
	require.NoError(t, l.Close())
	_, acceptErr = accepting()
	return dialErr, acceptErr
}

// stream sends several packets on a stream that is dialed by way of host.
func stream(t *testing.T, client, server cmtest.Adapter, host string) {
	t.Helper()
	l, err := server.ListenStream(":0", nil)
	require.NoError(t, err)
	conn, err := client.DialStream(cmtest.Context(t), at(host, l.Addr()), nil)
	require.NoError(t, err)
	accepted, err := l.Accept()
	require.NoError(t, err)
	message := bytes.Repeat([]byte("nine byte"), 1000)
	_, err = conn.Write(message)
	require.NoError(t, errors.Join(err, conn.Close()))
	got, err := io.ReadAll(accepted)
	require.NoError(t, err)
	assert.Equal(t, message, got)
}

func newUD(t *testing.T, a cmtest.Adapter) *ud.Endpoint {
	t.Helper()
	u, err := a.NewUD(nil)
	require.NoError(t, err)
	return u
}

// introduce runs a UD handshake by way of host, and returns the address that each end found.
func introduce(t *testing.T, client, server cmtest.Adapter, from, to *ud.Endpoint, host string) (byDialer, byListener ud.Addr) {
	t.Helper()
	ctx, l := cmtest.Context(t), listen(t, server)
	accepting := cmtest.Go(func() (*ud.Peer, error) {
		req, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		return req.AcceptUD(ctx, to, nil)
	})
	dialed, err := client.DialUD(ctx, from, at(host, l.Addr()), nil)
	require.NoError(t, err)
	accepted, err := accepting()
	require.NoError(t, err)
	return dialed.Addr, accepted.Addr
}

// datagram sends size bytes, and returns the GID that they came from.
func datagram(t *testing.T, from, to *ud.Endpoint, addr ud.Addr, size int) string {
	t.Helper()
	require.NoError(t, from.SendTo(cmtest.Context(t), make([]byte, size), addr))
	n, sender, err := to.RecvFrom(cmtest.Context(t), make([]byte, 4096))
	require.NoError(t, err)
	assert.Equal(t, size, n)
	return sender.GID().String()
}

// addrOf returns the address of u at one of its port's GIDs.
func addrOf(u *ud.Endpoint, gid string) ud.Addr {
	return ud.NewAddr(netip.MustParseAddr(gid).As16(), u.LocalAddr().QPN(), u.LocalAddr().QKey())
}

// everything checks RC, a stream and UD by way of host, and returns the MTU of RC.
func everything(t *testing.T, client, server cmtest.Adapter, host, clientGID, serverGID string) uverbs.MTU {
	t.Helper()
	dialer, accepted := connect(t, client, server, host)
	assert.Equal(t, serverGID, dialer.Path.GID.String())
	assert.Equal(t, clientGID, accepted.Path.GID.String())
	stream(t, client, server, host)
	from, to := newUD(t, client), newUD(t, server)
	toServer, toClient := introduce(t, client, server, from, to, host)
	assert.Equal(t, clientGID, datagram(t, from, to, toServer, int(dialer.MTU)))
	assert.Equal(t, serverGID, datagram(t, to, from, toClient, int(dialer.MTU)))
	return dialer.MTU
}

func deviceFor(t *testing.T, host string) string {
	t.Helper()
	a, err := scm.OpenFor(cmtest.Context(t), net.JoinHostPort(host, "1"), nil)
	require.NoError(t, err)
	defer a.Close()
	return a.Device().Name()
}
