package rxe

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

// leakPatience is how long goroutines, and objects that the kernel frees later, may take to go.
var leakPatience = 5 * time.Second

// A LeakOption changes what [CheckLeaks] counts as a leak.
type LeakOption struct{ apply func(*leakCheck) }

// AllowOpenAtClose is for a test that closes a device with objects still open on purpose. They must
// be gone when the test ends all the same.
func AllowOpenAtClose() LeakOption {
	return LeakOption{func(c *leakCheck) { c.allowOpen = true }}
}

// CheckLeaks fails the test if it ends with more than it began with, as the kernel counts: objects
// in each open device context, descriptors, ring mappings, pinned memory, the rdma cgroup's charges
// and each device's resources, rdma_cm ids among them. Goroutines count too. So does any object
// that is still open when its device is closed, which would otherwise hide it.
//
// Call it first, so that it runs after the test's other clean-ups. It watches the whole process, so
// no unrelated test may run in parallel; parallel subtests under one call are fine. Calls may nest.
// It needs no device.
//
// Outside a guest other processes share the cgroup and the devices, so it leaves those two counts
// out, and logs that.
func CheckLeaks(t testing.TB, options ...LeakOption) {
	t.Helper()
	check := new(leakCheck)
	for _, option := range options {
		if option.apply != nil {
			option.apply(check)
		}
	}
	if !vm.Inside() && !testenv.UnderModel() {
		t.Log("rxe: not in a guest, so the leak check leaves out the rdma cgroup and the devices' resource counts")
	}
	before, err := takeCensus()
	if err != nil {
		t.Fatalf("rxe: cannot check for leaks: %v", err)
	}
	check.begin()
	t.Cleanup(func() {
		t.Helper()
		leaks, err := awaitBaseline(before)
		if leaks = append(check.end(), leaks...); len(leaks) > 0 {
			t.Errorf("rxe: leaked:\n%s", summarise(leaks))
		}
		if err != nil {
			t.Errorf("rxe: cannot check for leaks: %v", err)
		}
	})
}

func awaitBaseline(before census) ([]string, error) {
	deadline := time.Now().Add(leakPatience)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		late := time.Now().After(deadline)
		now, err := takeCensus()
		leaks := now.beyond(before)
		if late || err == nil && len(leaks) == 0 {
			return leaks, err
		}
		time.Sleep(pause)
	}
}

func summarise(leaks []string) string {
	const most = 40
	if len(leaks) > most {
		leaks = append(leaks[:most:most], fmt.Sprintf("and %d more", len(leaks)-most))
	}
	return strings.Join(leaks, "\n")
}

// leakCheck is one running call of CheckLeaks.
type leakCheck struct {
	allowOpen bool
	atClose   []string // guarded by running
}

// running holds the checks from the outermost to the innermost, which is charged with what closing
// devices leave.
var running struct {
	sync.Mutex
	checks []*leakCheck
}

func (c *leakCheck) begin() {
	running.Lock()
	defer running.Unlock()
	chargeInnermost()
	running.checks = append(running.checks, c)
}

func (c *leakCheck) end() []string {
	running.Lock()
	defer running.Unlock()
	chargeInnermost()
	running.checks = slices.DeleteFunc(running.checks, func(other *leakCheck) bool { return other == c })
	return c.atClose
}

// chargeInnermost needs running's lock.
func chargeInnermost() {
	for kind := range verbs.LeftAtClose {
		left := verbs.LeftAtClose[kind].Swap(0)
		if last := len(running.checks) - 1; left > 0 && last >= 0 && !running.checks[last].allowOpen {
			c := running.checks[last]
			c.atClose = append(c.atClose, fmt.Sprintf("%v: %d still open when the device was closed", abi.Object(kind), left))
		}
	}
}
