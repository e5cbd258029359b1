package uverbs_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func limitCgroup(link rxe.Link, resource, limit string) {
	own := strings.TrimSpace(strings.TrimPrefix(string(must(os.ReadFile("/proc/self/cgroup"))), "0::"))
	check(os.WriteFile(filepath.Join("/sys/fs/cgroup", own, "rdma.max"), fmt.Appendf(nil, "%s %s=%s", link.Name, resource, limit), 0))
}

func TestEveryKernelAllocationCanFail(t *testing.T) {
	link := rxe.RequireGuest(t)
	onRoutes(t, func(r *rig) {
		w := r.newWorld()
		const objects = 8 // in a world
		defer limitCgroup(link, "hca_object", "max")
		for name, command := range w.commands() {
			if !strings.HasPrefix(name, "New") && name != "Register" {
				continue
			}
			limitCgroup(link, "hca_object", fmt.Sprint(objects))
			wantError(r, command(), unix.EAGAIN, "create", link.Name, "rdma.max")
			limitCgroup(link, "hca_object", fmt.Sprint(objects+1))
			r.ok(command())
		}

		defer limitCgroup(link, "hca_handle", "max")
		limitCgroup(link, "hca_handle", "1")
		wantError(r, errOf(uverbs.Open(link.Name, &uverbs.Config{CommandRoute: r.dev.CommandRoute()})), unix.EAGAIN, "rdma.max")
		limitCgroup(link, "hca_handle", "2")
		r.ok(briefly(uverbs.Open(link.Name, &uverbs.Config{CommandRoute: r.dev.CommandRoute()})))
	})
}

func TestEveryDescriptorOfOpenCanFail(t *testing.T) {
	link := rxe.RequireGuest(t)
	onRoutes(t, func(r *rig) {
		var usual unix.Rlimit
		check(unix.Getrlimit(unix.RLIMIT_NOFILE, &usual))
		free := must(unix.Dup(0))
		check(unix.Close(free))
		for _, name := range []string{link.Name, ""} {
			for spare := 0; ; spare++ {
				check(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(free + spare), Max: usual.Max}))
				err := briefly(uverbs.Open(name, &uverbs.Config{CommandRoute: r.dev.CommandRoute()}))
				check(unix.Setrlimit(unix.RLIMIT_NOFILE, &usual))
				if err == nil && spare >= 3 {
					break
				}
				wantError(r, err, unix.EMFILE, "ulimit -n")
			}
		}
	})
}

// refuse makes a system call fail in this process from now on, whenever the low
// half of one of its arguments has the value.
func refuse(call, argument, value uint32, errno unix.Errno) {
	const load, jumpIfEqual = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
	filter := []unix.SockFilter{
		{Code: load},
		{Code: jumpIfEqual, K: call, Jf: 3},
		{Code: load, K: 16 + 8*argument},
		{Code: jumpIfEqual, K: value, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	page := must(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))
	must(binary.Encode(page, binary.NativeEndian, []uint64{uint64(len(filter)), abi.Address(page[16:])})) // struct sock_fprog
	must(binary.Encode(page[16:], binary.NativeEndian, filter))
	_, _, failed := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(abi.Address(page)))
	if failed != 0 {
		panic(failed)
	}
}

var withoutIoctl = inChild("no ioctl", func(t testing.TB, link rxe.Link) {
	gids := fmt.Sprint(must(newRig(t, link, uverbs.RouteIoctl).dev.GIDs(1)))
	const verbsIoctl = 0xc0181b01
	for _, errno := range []unix.Errno{unix.ENOTTY, unix.EPERM} {
		refuse(unix.SYS_IOCTL, 1, verbsIoctl, errno)
		wantError(t, errOf(uverbs.Open(link.Name, &uverbs.Config{CommandRoute: uverbs.RouteIoctl})), errno, "ioctl")
		r := newRig(t, link, uverbs.RouteAuto)
		equal(t, "the route", r.dev.CommandRoute(), uverbs.RouteWrite)
		a, b := r.rc()
		a.sendTo(b, 8)
		if errno == unix.ENOTTY {
			equal(t, "the GIDs from sysfs", fmt.Sprint(must(r.dev.GIDs(1))), gids)
			wantError(t, errOf(r.dev.GID(1, 200)), uverbs.ErrNoGID)
			for _, command := range r.newWorld().commands() {
				r.ok(command())
			}
		}
	}
})

func TestWriteTakesOverWhereTheIoctlIsRefused(t *testing.T) { withoutIoctl(t) }

var withoutRings = inChild("no rings", func(t testing.TB, link rxe.Link) {
	w := newRig(t, link, uverbs.RouteAuto).newWorld()
	refuse(unix.SYS_MMAP, 3, unix.MAP_SHARED, unix.ENOMEM)
	for _, name := range []string{"NewCQ", "NewQP", "NewSRQ", "Resize"} {
		wantError(t, w.commands()[name](), unix.ENOMEM, "map a ring")
	}
	wantError(t, errOf(w.cq.Wait(w.ctx, uverbs.WaitAuto, make([]uverbs.Completion, 1))), unix.ENOMEM, "resize")
	for kind, want := range map[abi.Object]int{abi.ObjectCQ: 1, abi.ObjectQP: 2, abi.ObjectSRQ: 1} {
		equal(t, "the kernel's count of "+kind.String(), len(must(w.dev.Conn().Handles(kind))), want)
	}
	for _, object := range w.objects() {
		w.ok(object.Close())
	}
})

func TestRingThatCannotBeMappedLeavesNoObject(t *testing.T) { withoutRings(t) }

var afterSetuid = inChild("setuid", func(t testing.TB, link rxe.Link) {
	byIoctl, byWrite := newRig(t, link, uverbs.RouteAuto), newRig(t, link, uverbs.RouteWrite)
	equal(t, "the default route", byIoctl.dev.CommandRoute(), uverbs.RouteIoctl)
	byWrite.newWorld()
	a, b := byIoctl.rc()
	a.sendTo(b, 8)
	check(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 1 << 20, Max: 1 << 20}))
	check(syscall.Setuid(65534))

	a.sendTo(b, 8)
	wantError(t, errOf(byWrite.dev.NewPD()), unix.EACCES, "setuid", "ioctl route")
	wantError(t, errOf(byIoctl.pd.Register(make([]byte, 1<<20), 0)), unix.ENOMEM, "RLIMIT_MEMLOCK is 1048576", "ulimit -l")

	// No object can be destroyed by write() now, so they must go with the context.
	wantError(t, byWrite.dev.Close(), unix.EACCES)
	equal(t, "the counts", countsOf(byWrite.dev), counts{})
	check(byIoctl.dev.Close())
	status, maps := must(os.ReadFile("/proc/self/status")), must(os.ReadFile("/proc/self/maps"))
	if !regexp.MustCompile(`VmPin:\s+0 kB`).Match(status) || strings.Contains(string(maps), "uverbs0") {
		t.Errorf("memory is still pinned or mapped:\n%s%s", status, maps)
	}
})

func TestOnlyTheIoctlRouteSurvivesSetuid(t *testing.T) { afterSetuid(t) }
