package rxe_test

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestMain(m *testing.M) {
	rxe.RegisterRole("echo", echoRole)
	rxe.RegisterRole("reflect", reflectRole)
	rxe.RegisterRole("fail", failRole)
	rxe.Main(m, rxe.TwoHosts())
}

func readText(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return strings.TrimSpace(string(data))
}

func shell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s: %v\n%s", script, err, out)
	return string(out)
}

func deviceExists(name string) bool {
	_, err := os.Stat("/sys/class/infiniband/" + name)
	return err == nil
}

func portActive(t *testing.T, device string) bool {
	t.Helper()
	return readText(t, "/sys/class/infiniband", device, "ports/1/state") == "4: ACTIVE"
}

func gidIndex(t *testing.T, device string, addr netip.Addr) int {
	t.Helper()
	for index := range 16 {
		if netip.MustParseAddr(readText(t, "/sys/class/infiniband", device, "ports/1/gids", strconv.Itoa(index))).Unmap() == addr.WithZone("") {
			return index
		}
	}
	t.Fatalf("%s has no GID for %v", device, addr)
	return 0
}

func checkLink(t *testing.T, link rxe.Link) {
	t.Helper()
	assert.True(t, portActive(t, link.Name), "%s is not active", link.Name)
	require.True(t, link.Addr.Is4(), "addresses of the wrong kind: %+v", link)
	require.True(t, link.Addr6.Is6(), "addresses of the wrong kind: %+v", link)
	require.True(t, link.Addr6.IsPrivate(), "addresses of the wrong kind: %+v", link)
	require.True(t, link.LinkLocal.IsLinkLocalUnicast(), "addresses of the wrong kind: %+v", link)
	for _, addr := range []netip.Addr{link.Addr, link.Addr6, link.LinkLocal} {
		gidIndex(t, link.Name, addr)
		listener, err := net.Listen("tcp", netip.AddrPortFrom(addr, 0).String())
		require.NoError(t, err)
		listener.Close()
	}
}

func TestGuestLinkIsReadyAtOnce(t *testing.T) {
	checkLink(t, rxe.RequireGuest(t))
}

func TestGuestChargesTheTestsOwnCgroup(t *testing.T) {
	link := rxe.RequireGuest(t)
	cgroup := "/sys/fs/cgroup" + strings.TrimPrefix(readText(t, "/proc/self/cgroup"), "0::")
	assert.Equal(t, strconv.Itoa(os.Getpid()), readText(t, cgroup, "cgroup.procs"))
	shell(t, "ibv_devinfo -d "+link.Name)
	shell(t, "echo "+link.Name+" hca_handle=0 >"+cgroup+"/rdma.max")
	defer shell(t, "echo "+link.Name+" hca_handle=max >"+cgroup+"/rdma.max")
	out, err := exec.Command("ibv_devinfo", "-d", link.Name).CombinedOutput()
	assert.Error(t, err, "rdma.max did not stop a context:\n%s", out)
}

func TestGuestHasRoomForManyConnections(t *testing.T) {
	rxe.RequireGuest(t)
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	assert.NoError(t, err)
	assert.GreaterOrEqual(t, limit.Cur, uint64(100_000))
}

func TestGuestLoadsModulesOnDemand(t *testing.T) {
	rxe.RequireGuest(t)
	shell(t, "ip link add near type veth peer name far; ip link delete near; modprobe bonding; test -d /sys/module/bonding")
}

// With the harness's own directory hidden, a guest is a real host that has a device.
func TestRealHostLendsItsDeviceAndIsNotChanged(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	rxe.RequireGuest(t)
	out := shell(t, `unshare -m sh -ec 'mount -t tmpfs none /.guest; unset PURERDMA_KERNEL PURERDMA_STRICT; exec "$0" "$@"' '`+
		os.Args[0]+`' -test.v -test.run 'TestRoleGets|TestExtraLink'`)
	for _, want := range []string{
		"PASS: TestRoleGetsItsLinkArgumentsAndStreams/local", "SKIP: TestRoleGetsItsLinkArgumentsAndStreams/remote",
		"SKIP: TestExtraLink", "using this machine's rxe0",
	} {
		assert.Contains(t, out, want)
	}
}

func TestExtraLinkCanBeBrokenAndIsRemoved(t *testing.T) {
	rxe.RequireGuest(t)
	var name string
	t.Run("use", func(t *testing.T) {
		link := rxe.NewLink(t, nil)
		name = link.Name
		checkLink(t, link.Link)
		err := link.Down()
		require.NoError(t, err)
		require.False(t, portActive(t, name), "still up after Down: %v", err)
		require.NoError(t, link.Up())
		checkLink(t, link.Link)
		for _, remove := range []func() error{link.DeleteDevice, link.DeleteNetdev} {
			require.NoError(t, link.Up())
			err := remove()
			require.NoError(t, err)
			require.False(t, deviceExists(name), "still there after deletion: %v", err)
		}
	})
	t.Run("configure", func(t *testing.T) {
		prefix := netip.MustParsePrefix("fd00:1::7/64")
		link := rxe.NewLink(t, &rxe.LinkConfig{Addrs: []netip.Prefix{prefix}, MTU: 9000})
		name = link.Name
		assert.False(t, link.Addr.IsValid(), "got %+v, want only %v", link.Link, prefix)
		assert.Equal(t, prefix.Addr(), link.Addr6)
		assert.Equal(t, "9000", readText(t, "/sys/class/net", link.Netdev, "mtu"))
	})
	assert.False(t, deviceExists(name), "%s outlived its test", name)
}
