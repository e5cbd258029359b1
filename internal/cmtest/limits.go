package cmtest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/testenv"
	"github.com/purerdma/purerdma/test/rxe"
)

// Scale returns long under PURERDMA_SOAK=1, and else short.
func Scale(short, long int) int {
	if testenv.Soak() {
		return long
	}
	return short
}

func cgroupFile(t testing.TB, name string) string {
	t.Helper()
	own, err := os.ReadFile("/proc/self/cgroup")
	Check(t, err)
	return filepath.Join("/sys/fs/cgroup", strings.TrimSpace(strings.TrimPrefix(string(own), "0::")), name)
}

// Charged returns how many contexts and objects of a device the kernel has
// charged to this process's cgroup. It needs a guest.
func Charged(t testing.TB, device string) (contexts, objects int) {
	t.Helper()
	rxe.RequireGuest(t)
	text, err := os.ReadFile(cgroupFile(t, "rdma.current"))
	Check(t, err)
	_, line, _ := strings.Cut("\n"+string(text), "\n"+device+" ")
	_, err = fmt.Sscanf(line, "hca_handle=%d hca_object=%d", &contexts, &objects)
	Check(t, err)
	return contexts, objects
}

// LimitObjects lets the process make n more kernel objects on a device, until
// lift is called or the test ends. It needs a guest.
func LimitObjects(t testing.TB, device string, n int) (lift func()) {
	t.Helper()
	_, objects := Charged(t, device)
	return limitCgroup(t, device+" hca_object=", objects+n)
}

// LimitContexts is LimitObjects for the device's contexts.
func LimitContexts(t testing.TB, device string, n int) (lift func()) {
	t.Helper()
	contexts, _ := Charged(t, device)
	return limitCgroup(t, device+" hca_handle=", contexts+n)
}

func limitCgroup(t testing.TB, key string, limit int) (lift func()) {
	t.Helper()
	file := cgroupFile(t, "rdma.max")
	Check(t, os.WriteFile(file, fmt.Append(nil, key, limit), 0))
	lift = sync.OnceFunc(func() { Check(t, os.WriteFile(file, []byte(key+"max"), 0)) })
	t.Cleanup(lift)
	return lift
}

// LimitDescriptors lets the process open n more descriptors, until lift is
// called or the test ends.
func LimitDescriptors(t testing.TB, n int) (lift func()) {
	t.Helper()
	var old unix.Rlimit
	Check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &old))
	// The limit is on a descriptor's number, so it goes to the first gap after n.
	fd := 0
	for ; ; fd++ {
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err != nil {
			if n--; n < 0 {
				break
			}
		}
	}
	Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(fd), Max: old.Max}))
	lift = sync.OnceFunc(func() { Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &old)) })
	t.Cleanup(lift)
	return lift
}

// CPUTime returns how much CPU the process has used.
func CPUTime(t testing.TB) time.Duration {
	t.Helper()
	var usage unix.Rusage
	Check(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
