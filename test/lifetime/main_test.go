// Package lifetime tests, for every connection manager, that nothing leaks and
// nothing hangs. PURERDMA_SOAK=1 runs the long forms.
package lifetime

import (
	"errors"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestMain(m *testing.M) { device.Main(m) }

// patient keeps a slow machine from timing a handshake out.
var patient = cmtest.Options{HandshakeTimeout: cmtest.Patience}

var handshakes = []cmtest.Transport{cmtest.RC, cmtest.UD}

func newHost(t *testing.T, m cmtest.Manager) *cmtest.Host {
	t.Helper()
	link := device.Require(t)
	h := m.NewHostOn(t, link, link.Addr, patient)
	h.CacheAH(t)
	return h
}

// echoHost accepts and echoes on every transport until the test ends.
type echoHost struct {
	*cmtest.Host
	streams string
}

func newEchoHost(t *testing.T, m cmtest.Manager) echoHost {
	t.Helper()
	h := newHost(t, m)
	// Its Close rightly tells of echoes to peers that the test has broken off.
	t.Cleanup(func() { _ = h.Close() })
	side := cmtest.NewSide(t, h)
	streams, err := h.ListenStream(cmtest.AnyPort(h.Link.Addr), nil)
	require.NoError(t, err)
	go side.Serve(h.Listener, func() {})
	go cmtest.EchoDatagrams(side.Datagrams)
	go cmtest.EchoStreams(streams)
	return echoHost{h, streams.Addr().String()}
}

// wantEmpty checks the counts of an adapter that has been closed.
func wantEmpty(t *testing.T, a cmtest.Adapter) {
	t.Helper()
	s := a.Stats()
	held := [...]int{s.Objects.PDs, s.Objects.MRs, s.Objects.CQs, s.Objects.QPs, s.Objects.AHs, int(s.Objects.PinnedBytes)}
	assert.Empty(t, s.Handshakes.Records)
	assert.Equal(t, [len(held)]int{}, held, "a closed adapter counts %+v", s)
}

// stats returns counts in which ucm has one AH for each host.
func stats(t *testing.T, a cmtest.Adapter) (s cmtest.Stats) {
	t.Helper()
	cmtest.Steadily(t, a.Device(), func() { s = a.Stats() })
	return s
}

// census is stats with the number of objects that the kernel charges at the same time.
func census(t *testing.T, h *cmtest.Host) (s cmtest.Stats, charged int) {
	t.Helper()
	cmtest.Steadily(t, h.Device(), func() {
		s = h.Stats()
		_, charged = cmtest.Charged(t, h.Link.Name)
	})
	return s, charged
}

func descriptors(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

// inParallel calls f for 0 to n-1 from several goroutines, each of which stops
// at its first error.
func inParallel(t *testing.T, goroutines, n int, f func(i int) error) {
	t.Helper()
	errs := make([]error, goroutines)
	var all sync.WaitGroup
	for g := range goroutines {
		all.Go(func() {
			for i := g; i < n && errs[g] == nil; i += goroutines {
				errs[g] = f(i)
			}
		})
	}
	all.Wait()
	require.NoError(t, errors.Join(errs...))
}
