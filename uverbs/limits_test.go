package uverbs_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func (r *rig) limitCgroup(resource, limit string) {
	own := strings.TrimSpace(strings.TrimPrefix(string(must(os.ReadFile("/proc/self/cgroup"))), "0::"))
	require.NoError(r, os.WriteFile(filepath.Join("/sys/fs/cgroup", own, "rdma.max"), fmt.Appendf(nil, "%s %s=%s", r.link.Name, resource, limit), 0))
}

func TestEveryKernelAllocationCanFail(t *testing.T) {
	link := rxe.RequireGuest(t)
	onRoutes(t, func(r *rig) {
		w := r.newWorld()
		const objects = 8 // in a world
		defer r.limitCgroup("hca_object", "max")
		for name, command := range w.commands() {
			if !strings.HasPrefix(name, "New") && name != "Register" {
				continue
			}
			r.limitCgroup("hca_object", fmt.Sprint(objects))
			wantError(r, command(), unix.EAGAIN, "create", link.Name, "raise hca_object=8 in /sys/fs/cgroup/")
			r.limitCgroup("hca_object", fmt.Sprint(objects+1))
			require.NoError(r, command())
		}

		defer r.limitCgroup("hca_handle", "max")
		r.limitCgroup("hca_handle", "1")
		wantError(r, errOf(uverbs.Open(link.Name, &uverbs.Config{CommandRoute: r.dev.CommandRoute()})), unix.EAGAIN, "raise hca_handle=1")
		r.limitCgroup("hca_handle", "2")
		require.NoError(r, briefly(uverbs.Open(link.Name, &uverbs.Config{CommandRoute: r.dev.CommandRoute()})))
	})
}

func TestEveryDescriptorOfOpenCanFail(t *testing.T) {
	link := device.RequireIsolated(t)
	onRoutes(t, func(r *rig) {
		var usual unix.Rlimit
		require.NoError(r, unix.Getrlimit(unix.RLIMIT_NOFILE, &usual))
		free := must(unix.Dup(0))
		require.NoError(r, unix.Close(free))
		for _, name := range []string{link.Name, ""} {
			for spare := 0; ; spare++ {
				require.NoError(r, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(free + spare), Max: usual.Max}))
				err := briefly(uverbs.Open(name, &uverbs.Config{CommandRoute: r.dev.CommandRoute()}))
				require.NoError(r, unix.Setrlimit(unix.RLIMIT_NOFILE, &usual))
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

var withoutIoctl = inChild("no ioctl", func(t testing.TB, link device.Link) {
	gids := fmt.Sprint(must(newRig(t, link, uverbs.RouteIoctl).dev.GIDs(1)))
	const verbsIoctl = 0xc0181b01
	for _, errno := range []unix.Errno{unix.ENOTTY, unix.EPERM} {
		refuse(unix.SYS_IOCTL, 1, verbsIoctl, errno)
		wantError(t, errOf(uverbs.Open(link.Name, &uverbs.Config{CommandRoute: uverbs.RouteIoctl})), errno, "ioctl")
		r := newRig(t, link, uverbs.RouteAuto)
		assert.Equal(t, uverbs.RouteWrite, r.dev.CommandRoute(), "the route")
		a, b := r.rc()
		a.sendTo(b, 8)
		if errno == unix.ENOTTY {
			assert.Equal(t, gids, fmt.Sprint(must(r.dev.GIDs(1))), "the GIDs from sysfs")
			require.ErrorIs(t, errOf(r.dev.GID(1, 200)), uverbs.ErrNoGID)
			for _, command := range r.newWorld().commands() {
				require.NoError(r, command())
			}
		}
	}
})

func TestWriteTakesOverWhereTheIoctlIsRefused(t *testing.T) { withoutIoctl(t) }

var withoutRings = inChild("no rings", func(t testing.TB, link device.Link) {
	w := newRig(t, link, uverbs.RouteAuto).newWorld()
	refuse(unix.SYS_MMAP, 3, unix.MAP_SHARED, unix.ENOMEM)
	for _, name := range []string{"NewCQ", "NewQP", "NewSRQ", "Resize"} {
		wantError(t, w.commands()[name](), unix.ENOMEM, "map a ring")
	}
	wantError(t, errOf(w.cq.Wait(w.ctx, uverbs.WaitAuto, make([]uverbs.Completion, 1))), unix.ENOMEM, "resize")
	for kind, want := range map[abi.Object]int{abi.ObjectCQ: 1, abi.ObjectQP: 2, abi.ObjectSRQ: 1} {
		assert.Equal(t, want, len(must(w.dev.Conn().Handles(kind))), "the kernel's count of "+kind.String())
	}
	for _, object := range w.objects() {
		require.NoError(w, object.Close())
	}
})

func TestRingThatCannotBeMappedLeavesNoObject(t *testing.T) { withoutRings(t) }

var afterSetuid = inChild("setuid", func(t testing.TB, link device.Link) {
	byIoctl, byWrite := newRig(t, link, uverbs.RouteAuto), newRig(t, link, uverbs.RouteWrite)
	assert.Equal(t, uverbs.RouteIoctl, byIoctl.dev.CommandRoute(), "the default route")
	byWrite.newWorld()
	a, b := byIoctl.rc()
	a.sendTo(b, 8)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 1 << 20, Max: 1 << 20}))
	require.NoError(t, syscall.Setuid(65534))

	a.sendTo(b, 8)
	wantError(t, errOf(byWrite.dev.NewPD()), unix.EACCES, "setuid", "ioctl route")
	wantError(t, errOf(byIoctl.pd.Register(make([]byte, 1<<20), 0)), unix.ENOMEM, "RLIMIT_MEMLOCK is 1048576", "ulimit -l")

	// No object can be destroyed by write() now, so they must go with the context.
	require.ErrorIs(t, byWrite.dev.Close(), unix.EACCES)
	assert.Equal(t, counts{}, countsOf(byWrite.dev), "the counts")
	require.NoError(t, byIoctl.dev.Close())
	assert.Regexp(t, `VmPin:\s+0 kB`, string(must(os.ReadFile("/proc/self/status"))))
	assert.NotContains(t, string(must(os.ReadFile("/proc/self/maps"))), "uverbs0")
})

func TestOnlyTheIoctlRouteSurvivesSetuid(t *testing.T) { afterSetuid(t) }
