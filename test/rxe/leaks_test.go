package rxe

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// verdict stands in for a test that is meant to fail.
type verdict struct {
	testing.TB
	cleanups []func()
	report   strings.Builder
}

func (v *verdict) Cleanup(f func())                  { v.cleanups = append(v.cleanups, f) }
func (v *verdict) Errorf(format string, args ...any) { fmt.Fprintf(&v.report, format, args...) }

// judge returns what CheckLeaks says of body.
func judge(t *testing.T, body func(), options ...LeakOption) string {
	v := &verdict{TB: t}
	CheckLeaks(v, options...)
	body()
	for _, f := range slices.Backward(v.cleanups) {
		f()
	}
	return v.report.String()
}

func expectLeaks(t *testing.T, body func(), patterns ...string) {
	t.Helper()
	defer func(usual time.Duration) { leakPatience = usual }(leakPatience)
	leakPatience = 0
	report := judge(t, body)
	for _, pattern := range patterns {
		assert.Regexp(t, pattern, report)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func makeOneOfEach(dev *uverbs.Device, link Link) {
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(1))
	must(pd.Register(make([]byte, 1), 0))
	must(pd.NewMW(uverbs.MWType1))
	must(pd.NewSRQ(nil))
	must(pd.NewQP(&uverbs.QPConfig{Type: uverbs.UD, SendCQ: cq, RecvCQ: cq}))
	gids := must(dev.GIDs(1))
	own := gids[slices.IndexFunc(gids, func(e uverbs.GIDEntry) bool { return e.GID.Addr() == link.Addr })]
	must(pd.NewAH(uverbs.Path{GID: own.GID, GIDIndex: own.Index}))
}

func eachKind(format string) (patterns []string) {
	for _, kind := range []string{"PD", "MR", "MW", "CQ", "QP", "SRQ", "AH"} {
		patterns = append(patterns, fmt.Sprintf(format, kind))
	}
	return patterns
}

func TestLeaksHiddenByClosingTheDevice(t *testing.T) {
	link := Require(t)
	CheckLeaks(t)
	sweep := func() {
		dev := must(uverbs.Open(link.Name, nil))
		makeOneOfEach(dev, link)
		assert.NoError(t, dev.Close())
	}
	expectLeaks(t, sweep, eachKind(`\n%s: 1 still open when the device was closed`)...)
	assert.Empty(t, judge(t, sweep, AllowOpenAtClose()))
}

func TestLeaksInAContextThatStaysOpen(t *testing.T) {
	link := RequireGuest(t)
	CheckLeaks(t, AllowOpenAtClose())
	dev := must(uverbs.Open(link.Name, nil))
	defer dev.Close()
	expectLeaks(t, func() { makeOneOfEach(dev, link) }, append(eachKind(`\n%s in the context of fd \d+: 1, was 0, handles`),
		`objects of rxe0 charged to the cgroup: 7, was 0`, `qp resources of rxe0: 2, was 1`,
		`pinned memory in KiB: \d+, was 0`, `ring mapping \w+-\w+ of /dev/infiniband/uverbs`)...)
	assert.Empty(t, judge(t, func() { _ = must(dev.NewPD()).Close() }))
}

func TestLeakedDevice(t *testing.T) {
	link := RequireGuest(t)
	CheckLeaks(t)
	var dev *uverbs.Device
	expectLeaks(t, func() { dev = must(uverbs.Open(link.Name, nil)) },
		`fd \d+ \(/dev/infiniband/uverbs\d+\)`, `contexts of rxe0 charged to the cgroup: 1, was 0`,
		`ctx resources of rxe0: 1, was 0`, `completion channel in the context`, `async event file in the context`,
		`(?s)goroutine \d+ \[.*uverbs.readEvents`)
	_ = dev.Close()
}

func TestLeakedCompletionChannel(t *testing.T) {
	RequireGuest(t)
	CheckLeaks(t)
	fd := must(sys.OpenNode(uverbsNodes+"0", 0))
	defer unix.Close(fd)
	conn := abi.NewConn(fd, abi.DriverRXE, false)
	defer unix.Close(must(conn.GetContext(abi.DriverData{})))
	var channel int
	expectLeaks(t, func() { channel = must(conn.CreateCompChannel()) }, `completion channel in the context of fd \d+: 1, was 0`)
	_ = unix.Close(channel)
}

func TestLeakedCMID(t *testing.T) {
	link := RequireGuest(t)
	CheckLeaks(t)
	fd := must(sys.OpenNode(sys.NodeDir+"/rdma_cm", 0))
	defer unix.Close(fd)
	send := func(command uint32, request []byte, answerSize uint16) {
		header := binary.NativeEndian.AppendUint32(nil, command)
		header = binary.NativeEndian.AppendUint16(header, uint16(len(request)))
		must(unix.Write(fd, append(binary.NativeEndian.AppendUint16(header, answerSize), request...)))
	}
	id := must(unix.Mmap(-1, 0, 4, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))
	defer func() { _ = unix.Munmap(id) }()

	expectLeaks(t, func() {
		const createID, bindIP, portSpaceTCP = 0, 2, 0x106
		create := make([]byte, 24) // struct rdma_ucm_create_id
		binary.NativeEndian.PutUint64(create[8:], abi.Address(id))
		binary.NativeEndian.PutUint16(create[16:], portSpaceTCP)
		send(createID, create, 4)
		bind := make([]byte, 40) // struct rdma_ucm_bind_ip
		binary.NativeEndian.PutUint16(bind[8:], unix.AF_INET)
		copy(bind[12:], link.Addr.AsSlice())
		copy(bind[36:], id)
		send(bindIP, bind, 0)
	}, `cm_id resources of rxe0: 1, was 0`)
}

func TestLeakedFileAndGoroutine(t *testing.T) {
	CheckLeaks(t)
	var file *os.File
	release := make(chan struct{})
	expectLeaks(t, func() {
		file = must(os.Open(os.DevNull))
		go func() { <-release }()
	}, `fd \d+ \(/dev/null\)`, `(?s)goroutine \d+ \[.*TestLeakedFileAndGoroutine.*leaks_test.go`)
	close(release)
	_ = file.Close()
}

func TestWhatEndsSoonIsNoLeak(t *testing.T) {
	assert.Empty(t, judge(t, func() {
		file := must(os.Open(os.DevNull))
		go func() {
			time.Sleep(100 * time.Millisecond)
			_ = file.Close()
		}()
	}))
}

func TestLinksAndPeersAreNoLeak(t *testing.T) {
	RequireGuest(t)
	CheckLeaks(t)
	NewLink(t, nil)
	assert.Zero(t, RequirePeer(t).Shell("true").Wait())
}

func BenchmarkCheckLeaks(b *testing.B) {
	Require(b)
	for b.Loop() {
		must(takeCensus())
		must(takeCensus())
	}
}
