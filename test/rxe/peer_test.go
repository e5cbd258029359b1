package rxe_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

const reflectPort = 7007

// reflectRole sends every UDP datagram back.
func reflectRole(rxe.Link, []string) error {
	conn, err := net.ListenUDP("udp", &net.UDPAddr{Port: reflectPort})
	if err != nil {
		return err
	}
	fmt.Println("ready")
	for buffer := make([]byte, 64); ; {
		n, from, err := conn.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return err
		}
		_, _ = conn.WriteToUDPAddrPort(buffer[:n], from)
	}
}

func reflectingPeer(t *testing.T) *rxe.Peer {
	t.Helper()
	peer := rxe.RequirePeer(t)
	peer.Start("reflect").ReadLine()
	return peer
}

// reflected sends count datagrams, and returns how many come back with no gap longer than wait.
func reflected(t *testing.T, addr netip.Addr, count int, wait time.Duration) (n int) {
	t.Helper()
	conn, err := net.ListenUDP("udp", nil)
	require.NoError(t, err)
	defer conn.Close()
	for range count {
		if _, err := conn.WriteToUDPAddrPort([]byte("x"), netip.AddrPortFrom(addr, reflectPort)); err != nil {
			return 0
		}
	}
	for ; n < count; n++ {
		_ = conn.SetReadDeadline(time.Now().Add(wait))
		if _, err := conn.Read(make([]byte, 1)); err != nil {
			break
		}
	}
	return n
}

// reflectedOverLoss is reflected for a wire that drops datagrams. It ends the
// count not at a silence, but at the echo of a marker that was sent behind them.
func reflectedOverLoss(t *testing.T, addr netip.Addr, count int) (n int) {
	t.Helper()
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, reflectPort)))
	require.NoError(t, err)
	defer conn.Close()
	send := func(b byte) {
		_, err := conn.Write([]byte{b})
		require.NoError(t, err)
	}
	const datum, marker = 'x', 'm'
	for range count {
		send(datum)
	}
	for start, echo := time.Now(), []byte{0}; echo[0] != marker; {
		_ = conn.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
		switch _, err := conn.Read(echo); {
		case err == nil && echo[0] == datum:
			n++
		case err == nil:
		case !errors.Is(err, os.ErrDeadlineExceeded) || time.Since(start) > time.Minute:
			t.Fatalf("no marker came back: %v", err)
		default:
			send(marker)
		}
	}
	return n
}

func checkReachable(t *testing.T, link rxe.Link) {
	t.Helper()
	for _, addr := range []netip.Addr{link.Addr, link.Addr6, link.LinkLocal} {
		require.Equal(t, 1, reflected(t, addr, 1, 20*time.Second))
	}
}

// awaitPingPong is a command that returns once ibv_rc_pingpong listens on its port, 0x4853.
const awaitPingPong = "until grep -q ':4853 [0:]* 0A' /proc/net/tcp*; do sleep 0.05; done"

func TestPeerIsAnotherMachineThatRoCEReaches(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	peer := rxe.RequirePeer(t)
	checkLink(t, peer.Local)
	assert.NotEqual(t, readText(t, "/proc/sys/kernel/random/boot_id"), peer.Shell("cat /proc/sys/kernel/random/boot_id").ReadLine(), "the peer runs on this kernel")
	// Both ends list their GIDs in the same order.
	pingPong := fmt.Sprintf("ibv_rc_pingpong -d %s -g %d -n 5 -e", peer.Local.Name, gidIndex(t, peer.Local.Name, peer.Local.Addr))
	server := peer.Shell(pingPong + " & " + awaitPingPong + "; echo listening; wait $!")
	for server.ReadLine() != "listening" {
	}
	out := shell(t, pingPong+" "+peer.Remote.Addr.String())
	assert.Contains(t, out, "5 iters")
	assert.Zero(t, server.Wait())
}

func TestBlockRoCEStopsNothingElse(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	peer := reflectingPeer(t)
	// arrived counts the datagrams that the peer's UDP sockets, rxe's among them, have been given.
	arrived := func() (n int) {
		line := peer.Shell("awk '/^Udp: [0-9]/ || /^Udp6InDatagrams/ { n += $2 } END { print n }' /proc/net/snmp /proc/net/snmp6").ReadLine()
		_, err := fmt.Sscan(line, &n)
		require.NoError(t, err)
		return n
	}
	probe := func() int {
		before := arrived()
		for _, addr := range []netip.Addr{peer.Remote.Addr, peer.Remote.Addr6} {
			conn, err := net.Dial("udp", netip.AddrPortFrom(addr, 4791).String())
			require.NoError(t, err)
			defer conn.Close()
			_, err = conn.Write(make([]byte, 32))
			require.NoError(t, err)
		}
		checkReachable(t, peer.Remote) // three more, behind those two
		return arrived() - before - 3
	}
	peer.BlockRoCE()
	assert.Zero(t, probe())
	peer.Restore()
	assert.Equal(t, 2, probe())
}

func TestLossDropsAboutItsShare(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	peer := reflectingPeer(t)
	checkReachable(t, peer.Remote)
	peer.SetLoss(0.3)
	// 0.7 * 0.7 of them come back: 74, with a standard deviation of 6.
	n := reflectedOverLoss(t, peer.Remote.Addr, 150)
	assert.GreaterOrEqual(t, n, 40)
	assert.LessOrEqual(t, n, 110)
	peer.SetLoss(0)
	assert.Equal(t, 50, reflected(t, peer.Remote.Addr, 50, 20*time.Second))
}

func TestDelayAppliesEachWay(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	peer := reflectingPeer(t)
	checkReachable(t, peer.Remote)
	const delay = 200 * time.Millisecond
	peer.SetDelay(delay)
	start := time.Now()
	n := reflected(t, peer.Remote.Addr, 1, 20*time.Second)
	assert.Equal(t, 1, n)
	assert.GreaterOrEqual(t, time.Since(start), 2*delay*9/10)
}

func TestMTUIsSetForEachEnd(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	peer := reflectingPeer(t)
	peer.SetMTU(9000, 600)
	assert.Contains(t, shell(t, "ibv_devinfo -d "+peer.Local.Name+" | grep active_mtu"), "4096")
	out, _ := io.ReadAll(peer.Shell("ibv_devinfo | grep active_mtu"))
	assert.Contains(t, string(out), "512")
	peer.Restore()
	checkReachable(t, peer.Remote)
}

func TestOutagesSpareTheControlPathAndEnd(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	peer := reflectingPeer(t)
	echo := peer.Shell("cat")
	for name, outage := range map[string]func(){"Cut": peer.Cut, "LocalDown": peer.LocalDown, "RemoteDown": peer.RemoteDown} {
		outage()
		assert.Zero(t, reflected(t, peer.Remote.Addr, 1, 200*time.Millisecond), "%s: a datagram came back", name)
		assert.Equal(t, name != "LocalDown", portActive(t, peer.Local.Name))
		_, err := fmt.Fprintln(echo, name)
		assert.NoError(t, err)
		assert.Equal(t, name, echo.ReadLine())
		peer.Restore()
		checkLink(t, peer.Local)
		checkReachable(t, peer.Remote)
	}
}

func TestFaultsEndWithTheirTest(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	rxe.RequireGuest(t)
	var device string
	t.Run("break", func(t *testing.T) {
		peer := rxe.RequirePeer(t)
		device = peer.Local.Name
		peer.SetLoss(1)
		peer.Cut()
		peer.RemoteDown()
	})
	assert.False(t, deviceExists(device), "%s outlived its test", device)
	checkReachable(t, reflectingPeer(t).Remote)
}
