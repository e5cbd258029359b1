package rc_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/rxe"
)

// The counts here are of both ends of a connection by scm, which are in this process.

var dialConfigs = map[string]*rc.Config{"default": nil, "small": smallest}

// leastCost returns the least that count rises by over a Dial, its Accept and their
// Close. Work that the clock brings about, such as a watcher's poll, only adds to some.
func leastCost(t *testing.T, h *cmtest.Host, cfg *rc.Config, count func() uint64) uint64 {
	least := uint64(math.MaxUint64)
	for range 12 {
		before := count()
		a, b := h.Pair(t, cfg, cfg)
		rc.AwaitSpare(h.PD())
		require.NoError(t, errors.Join(a.Close(), b.Close()))
		cmtest.Eventually(t, "the records are reaped", func() bool { return len(h.Stats().Handshakes.Records) == 0 })
		least = min(least, count()-before)
	}
	return least
}

// wantCosts holds a Dial to a count, first on its own and then in a run.
func wantCosts(t *testing.T, alone, inARun uint64, count func() uint64) {
	// Or a slow machine would ask for the routes again at every Dial.
	defer func(usual time.Duration) { route.AnswerLifetime = usual }(route.AnswerLifetime)
	route.AnswerLifetime = time.Hour
	for name, cfg := range dialConfigs {
		t.Run(name, func(t *testing.T) {
			_, h := oneHost(t)
			cold := leastCost(t, h, cfg, count)
			rc.WarmPool(h.PD())
			warm := leastCost(t, h, cfg, count)
			t.Logf("%d alone, %d in a run", cold, warm)
			assert.LessOrEqual(t, cold, alone, "alone")
			assert.LessOrEqual(t, warm, inARun, "in a run")
			assert.Less(t, warm, cold)
		})
	}
}

func TestAllocationsOfADial(t *testing.T) {
	device.Logic(t)
	wantCosts(t, 380, 340, func() uint64 {
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		return memory.Mallocs
	})
}

func TestCommandsOfADial(t *testing.T) {
	device.OnlyModel(t, "it traces the commands")
	require.NoError(t, model.SetTrace(true))
	t.Cleanup(func() { require.NoError(t, model.Reset()) })
	var commands uint64
	wantCosts(t, 22, 12, func() uint64 {
		events, err := model.TakeTrace()
		require.NoError(t, err)
		for _, e := range events {
			if e.Kind == "command" {
				commands++
			}
		}
		return commands
	})
}

func TestSystemCallsOfADial(t *testing.T) {
	device.OnlyRXE(t, "the guest's kernel counts them")
	rxe.RequireGuest(t)
	stopOtherCPUs(t)
	wantCosts(t, 46, 31, countSystemCalls(t))
}

// stopOtherCPUs is for a test that opens perf events. The kernel patches its scheduler for the
// first, and again a second after the last has closed. QEMU can kill it if another CPU runs then.
func stopOtherCPUs(t *testing.T) {
	others, err := filepath.Glob("/sys/devices/system/cpu/cpu[1-9]*/online")
	require.NoError(t, err)
	set := func(online string) {
		for _, file := range others {
			require.NoError(t, os.WriteFile(file, []byte(online), 0))
		}
	}
	t.Cleanup(func() {
		time.Sleep(1500 * time.Millisecond) // nothing shows when the second patch is done
		set("1")
	})
	set("0")
}

// countSystemCalls counts those of all threads, but for the ones whose number depends on
// timing: those by which the Go runtime waits and wakes, which read and write are among.
func countSystemCalls(t *testing.T) func() uint64 {
	tracing := t.TempDir()
	require.NoError(t, unix.Mount("tracefs", tracing, "tracefs", 0, ""))
	text, err := os.ReadFile(filepath.Join(tracing, "events/raw_syscalls/sys_enter/id"))
	require.NoError(t, errors.Join(err, unix.Unmount(tracing, 0)))
	id, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	require.NoError(t, err)
	var filter []string
	for _, call := range []int{
		unix.SYS_FUTEX, unix.SYS_NANOSLEEP, unix.SYS_SCHED_YIELD, unix.SYS_EPOLL_PWAIT, unix.SYS_READ, unix.SYS_WRITE,
		unix.SYS_GETPID, unix.SYS_TGKILL, unix.SYS_RT_SIGRETURN, unix.SYS_CLOCK_GETTIME, sysEpollWait,
	} {
		filter = append(filter, fmt.Sprint("id != ", call))
	}
	threads, err := os.ReadDir("/proc/self/task")
	require.NoError(t, err)
	var counters []int
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name()) // each name is a number
		attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Config: id, Bits: unix.PerfBitInherit}
		fd, err := unix.PerfEventOpen(&attr, tid, -1, -1, unix.PERF_FLAG_FD_CLOEXEC)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, unix.Close(fd)) })
		require.NoError(t, unix.IoctlSetString(fd, unix.PERF_EVENT_IOC_SET_FILTER, strings.Join(filter, " && ")))
		counters = append(counters, fd)
	}
	return func() (total uint64) {
		for _, fd := range counters {
			var count [8]byte
			require.NoError(t, errOf(unix.Read(fd, count[:])))
			total += binary.NativeEndian.Uint64(count[:])
		}
		return total
	}
}

// sysEpollWait is amd64's number, which package unix lacks where there is no such call.
var sysEpollWait = map[bool]int{true: 232, false: unix.SYS_EPOLL_PWAIT}[runtime.GOARCH == "amd64"]

func TestAConnectionTakesLittleHeapBesideItsBuffers(t *testing.T) {
	device.OneKernel(t, "it tests this module's memory")
	// More endpoints would start the pool, which registers buffers in the background. Streams
	// take none from it, and among many a new thread of the runtime counts for little.
	for name, pairs := range map[string]int64{"endpoint": 12, "stream": 60} {
		t.Run(name, func(t *testing.T) {
			ctx, h := oneHost(t)
			connect := func() { h.Pair(t, nil, nil) }
			if name == "stream" { // which has 127 receives
				l := listenStream(t, h, smallStream)
				connect = func() {
					require.NoError(t, errOf(h.DialStream(ctx, l.Addr().String(), smallStream)))
					require.NoError(t, errOf(l.Accept()))
				}
			}
			heap := func() int64 {
				runtime.GC()
				runtime.GC() // which empties every sync.Pool
				var memory runtime.MemStats
				runtime.ReadMemStats(&memory)
				return int64(memory.HeapAlloc) - h.Stats().Objects.PinnedBytes
			}
			connect()
			before := heap()
			for range pairs {
				connect()
			}
			each := (heap() - before) / (2 * pairs)
			t.Logf("%d bytes", each)
			assert.LessOrEqual(t, each, int64(12<<10))
		})
	}
}

// Every timer of this module runs on a goroutine of its own, and every event wakes a thread.
// Only the heartbeats of KeepAlive remain, which are 10 s apart.
func TestIdleConnectionsWakeNothing(t *testing.T) {
	device.OneKernel(t, "it waits")
	const pairs = 20
	ctx, h := oneHost(t)
	var all []*rc.Endpoint
	for range pairs {
		a, b := h.Pair(t, smallest, smallest)
		all = append(all, a, b)
	}
	received := start(func() error {
		return together(pairs, func(i int) error { return errOf(all[2*i].Recv(ctx, nil)) })
	})
	activity := func() (goroutines uint64, switches int64) {
		created := []metrics.Sample{{Name: "/sched/goroutines-created:goroutines"}}
		metrics.Read(created)
		var usage unix.Rusage
		require.NoError(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return created[0].Value.Uint64(), int64(usage.Nvcsw) //nolint:unconvert // it has 32 bits on some systems
	}
	cmtest.Eventually(t, "nothing runs for longer than the watchers' period", func() bool {
		goroutinesBefore, switchesBefore := activity()
		time.Sleep(600 * time.Millisecond)
		goroutines, switches := activity()
		t.Logf("%d goroutines started, and threads slept %d times", goroutines-goroutinesBefore, switches-switchesBefore)
		return goroutines == goroutinesBefore && switches-switchesBefore < pairs // the test's own sleep takes a few
	})
	for i := range pairs {
		require.NoError(t, all[2*i+1].Send(ctx, nil))
	}
	require.NoError(t, received())
}
