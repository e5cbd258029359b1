package rxe

import (
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/purerdma/purerdma/test/rxe/internal/softroce"
)

// LinkConfig describes a link for [NewLink]. The zero value works.
type LinkConfig struct {
	_ [0]func()

	// Addrs are the interface's addresses besides its link-local one. Nil means an IPv4 and an IPv6
	// address in subnets of their own; an empty slice means none.
	Addrs []netip.Prefix
	// MTU is the interface's, 1500 by default. Below 1280 it has no IPv6 addresses.
	MTU int
}

// An ExtraLink is a link that one test owns and may break. Its methods may be called from any
// goroutine until the test ends.
type ExtraLink struct {
	Link
	spec softroce.Spec
}

var extraLinks atomic.Int32

// NewLink adds a dummy interface with an rxe device, and waits for its GIDs. It needs a guest, as
// [RequireGuest] does. The link is removed when the test ends, and the test fails if the device is
// still open then. A nil config means the defaults.
func NewLink(t testing.TB, config *LinkConfig) *ExtraLink {
	t.Helper()
	RequireGuest(t)
	const subnets = 255
	spec := softroce.Dummy(int(extraLinks.Add(1)-1)%subnets + 1)
	if config != nil && config.Addrs != nil {
		spec.Addrs = config.Addrs
	}
	if config != nil && config.MTU != 0 {
		spec.MTU = config.MTU
	}
	if err := spec.AddDummy(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := spec.DeleteNetdev(); err != nil {
			t.Error(err)
		}
	})
	return &ExtraLink{Link: linkOf(softroce.Describe(spec.Name)), spec: spec}
}

// Down takes the interface down, and returns once the port is.
func (l *ExtraLink) Down() error { return l.spec.Down() }

// Up returns once the port is active and has its GIDs again. It also undoes DeleteDevice.
func (l *ExtraLink) Up() error { return l.spec.Up() }

// DeleteDevice removes the RDMA device, as `rdma link delete` does. The kernel blocks that while
// the device is open or a ring is mapped; after 30 seconds it is an error.
func (l *ExtraLink) DeleteDevice() error { return l.spec.DeleteDevice() }

// DeleteNetdev removes the interface and with it the device. It blocks as DeleteDevice does.
func (l *ExtraLink) DeleteNetdev() error { return l.spec.DeleteNetdev() }
