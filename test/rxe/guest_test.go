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

	"golang.org/x/sys/unix"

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
	if err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(string(data))
}

func shell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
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
	if !portActive(t, link.Name) {
		t.Errorf("%s is not active", link.Name)
	}
	if !link.Addr.Is4() || !link.Addr6.Is6() || !link.Addr6.IsPrivate() || !link.LinkLocal.IsLinkLocalUnicast() {
		t.Fatalf("addresses of the wrong kind: %+v", link)
	}
	for _, addr := range []netip.Addr{link.Addr, link.Addr6, link.LinkLocal} {
		gidIndex(t, link.Name, addr)
		listener, err := net.Listen("tcp", netip.AddrPortFrom(addr, 0).String())
		if err != nil {
			t.Fatal(err)
		}
		listener.Close()
	}
}

func TestGuestLinkIsReadyAtOnce(t *testing.T) {
	checkLink(t, rxe.RequireGuest(t))
}

func TestGuestChargesTheTestsOwnCgroup(t *testing.T) {
	link := rxe.RequireGuest(t)
	cgroup := "/sys/fs/cgroup" + strings.TrimPrefix(readText(t, "/proc/self/cgroup"), "0::")
	if got := readText(t, cgroup, "cgroup.procs"); got != strconv.Itoa(os.Getpid()) {
		t.Errorf("the cgroup holds %q, want only this process", got)
	}
	shell(t, "ibv_devinfo -d "+link.Name)
	shell(t, "echo "+link.Name+" hca_handle=0 >"+cgroup+"/rdma.max")
	defer shell(t, "echo "+link.Name+" hca_handle=max >"+cgroup+"/rdma.max")
	if out, err := exec.Command("ibv_devinfo", "-d", link.Name).CombinedOutput(); err == nil {
		t.Errorf("rdma.max did not stop a context:\n%s", out)
	}
}

func TestGuestHasRoomForManyConnections(t *testing.T) {
	rxe.RequireGuest(t)
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil || limit.Cur < 100_000 {
		t.Errorf("nofile is %d (%v)", limit.Cur, err)
	}
}

func TestGuestLoadsModulesOnDemand(t *testing.T) {
	rxe.RequireGuest(t)
	shell(t, "ip link add near type veth peer name far; ip link delete near; modprobe bonding; test -d /sys/module/bonding")
}

// With the harness's own directory hidden, a guest is a real host that has a device.
func TestRealHostLendsItsDeviceAndIsNotChanged(t *testing.T) {
	rxe.RequireGuest(t)
	out := shell(t, `unshare -m sh -ec 'mount -t tmpfs none /.guest; unset PURERDMA_KERNEL PURERDMA_STRICT; exec "$0" "$@"' '`+
		os.Args[0]+`' -test.v -test.run 'TestRoleGets|TestExtraLink'`)
	for _, want := range []string{
		"PASS: TestRoleGetsItsLinkArgumentsAndStreams/local", "SKIP: TestRoleGetsItsLinkArgumentsAndStreams/remote",
		"SKIP: TestExtraLink", "using this machine's rxe0",
	} {
		if !strings.Contains(out, want) {
			t.Errorf("the output lacks %q:\n%s", want, out)
		}
	}
}

func TestExtraLinkCanBeBrokenAndIsRemoved(t *testing.T) {
	rxe.RequireGuest(t)
	var name string
	t.Run("use", func(t *testing.T) {
		link := rxe.NewLink(t, nil)
		name = link.Name
		checkLink(t, link.Link)
		if err := link.Down(); err != nil || portActive(t, name) {
			t.Fatalf("still up after Down: %v", err)
		}
		if err := link.Up(); err != nil {
			t.Fatal(err)
		}
		checkLink(t, link.Link)
		for _, remove := range []func() error{link.DeleteDevice, link.DeleteNetdev} {
			if err := link.Up(); err != nil {
				t.Fatal(err)
			}
			if err := remove(); err != nil || deviceExists(name) {
				t.Fatalf("still there after deletion: %v", err)
			}
		}
	})
	t.Run("configure", func(t *testing.T) {
		prefix := netip.MustParsePrefix("fd00:1::7/64")
		link := rxe.NewLink(t, &rxe.LinkConfig{Addrs: []netip.Prefix{prefix}, MTU: 9000})
		name = link.Name
		if link.Addr.IsValid() || link.Addr6 != prefix.Addr() {
			t.Errorf("got %+v, want only %v", link.Link, prefix)
		}
		if mtu := readText(t, "/sys/class/net", link.Netdev, "mtu"); mtu != "9000" {
			t.Errorf("the MTU is %s", mtu)
		}
	})
	if deviceExists(name) {
		t.Errorf("%s outlived its test", name)
	}
}
