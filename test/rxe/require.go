package rxe

import (
	"net/netip"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe/internal/softroce"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

// A Link is an rxe device and the network interface under it. Each valid address has a GID on
// port 1. It is a plain value, taken when the link was handed out.
type Link struct {
	_ [0]func()

	// Name is the RDMA device, such as rxe0.
	Name string
	// Netdev is its interface.
	Netdev string
	// Addr is the interface's IPv4 address.
	Addr netip.Addr
	// Addr6 is a routable IPv6 address: a unique local one in a guest. A real host may have none.
	Addr6 netip.Addr
	// LinkLocal is the link-local IPv6 address, with Netdev as its zone.
	LinkLocal netip.Addr
}

func linkOf(d softroce.Device) Link {
	return Link{Name: d.Name, Netdev: d.Netdev, Addr: d.Addr, Addr6: d.Addr6, LinkLocal: d.LinkLocal}
}

// Require returns a working link, which the test shares with all others and must not change.
// Without one it skips the test, or fails it under PURERDMA_STRICT=1. It may be called from
// parallel tests.
func Require(t testing.TB) Link {
	t.Helper()
	if testenv.UnderModel() {
		t.Fatal("needs soft-RoCE, but runs on the ConnectX model: call device.Require, or device.OnlyRXE")
	}
	if vm.Inside() {
		return linkOf(softroce.Describe(softroce.Dummy(0).Name))
	}
	device, ok := softroce.Find()
	if !ok {
		unavailable(t, "needs a soft-RoCE device")
	}
	return linkOf(device)
}

// RequireGuest is [Require] for a test that changes the machine or needs root. On a real host it
// always skips the test, or fails it under PURERDMA_STRICT=1.
func RequireGuest(t testing.TB) Link {
	t.Helper()
	if testenv.UnderModel() {
		t.Skip("only on rxe: needs a throw-away guest")
	}
	if !vm.Inside() {
		unavailable(t, "needs a throw-away guest")
	}
	return Require(t)
}

// InGuest reports whether this process runs in a guest. TestMain can use it to do slow work, such
// as building a program, on the host alone, and pass the result on in the environment.
func InGuest() bool { return vm.Inside() }

func unavailable(t testing.TB, need string) {
	t.Helper()
	switch {
	case !mainCalled:
		t.Fatalf("%s, but the package's TestMain does not call rxe.Main", need)
	case testenv.Strict():
		t.Fatalf("%s, and %s forbids a skip: %v", need, testenv.StrictVariable, noGuest)
	default:
		t.Skipf("%s: %v", need, noGuest)
	}
}
