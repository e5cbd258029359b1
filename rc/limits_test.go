package rc_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func init() {
	device.RegisterRole("prepare too much", func(link device.Link, _ []string) error {
		const limit, nobody = 8 << 20, 65534
		a, err := cmtest.SCM.Open(link.Name, cmtest.Options{})
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}), syscall.Setuid(nobody)); err != nil {
			return err
		}
		fmt.Println(errOf(rc.Prepare(a.PD(), 1, &rc.Config{MaxMessage: 1 << 30})))
		return a.Close()
	})
	device.RegisterRole("fill a cgroup", func(link device.Link, args []string) error {
		if err := os.WriteFile(args[0]+"/cgroup.procs", []byte("0"), 0); err != nil {
			return err
		}
		a, err := cmtest.SCM.Open(link.Name, cmtest.Options{})
		if err != nil {
			return err
		}
		made := -1
		for ; err == nil; made++ {
			_, err = rc.Prepare(a.PD(), 1, &rc.Config{MaxMessage: 2 << 20}) // 38 MiB
		}
		fmt.Println(made, err)
		return nil
	})
}

func TestBuffersBeyondTheMemlockLimitAreRefused(t *testing.T) {
	device.OneKernel(t, "it is slow")
	device.OnlyRXE(t, "it becomes another user")
	rxe.RequireGuest(t)
	role := device.Start(t, "prepare too much")
	assert.Regexp(t, "MaxMessage 1073741824.*RLIMIT_MEMLOCK is 8388608", role.ReadLine())
	assert.Zero(t, role.Wait())
}

func TestBuffersBeyondACgroupsMemoryAreRefused(t *testing.T) {
	device.OneKernel(t, "it is slow")
	device.OnlyRXE(t, "it makes a cgroup")
	rxe.RequireGuest(t)
	const group = "/sys/fs/cgroup/small"
	require.NoError(t, os.WriteFile("/sys/fs/cgroup/cgroup.subtree_control", []byte("+memory"), 0))
	require.NoError(t, os.Mkdir(group, 0o755))
	defer func() { assert.NoError(t, os.Remove(group)) }()
	require.NoError(t, os.WriteFile(group+"/memory.max", []byte("100M"), 0))
	role := device.Start(t, "fill a cgroup", group)
	assert.Regexp(t, "^1 .*small/memory.max allows 104857600 bytes", role.ReadLine())
	assert.Zero(t, role.Wait())
}

func TestBuffersBeyondTheHostsMemoryAreRefusedBeforeTheyAreAllocated(t *testing.T) {
	device.Logic(t)
	dev := openBare(t)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	depth := int(min(sys.PhysicalMemory()>>31+1, 64))
	assert.ErrorContains(t, errOf(rc.Prepare(dev.pd, 1, &rc.Config{MaxMessage: 1 << 30, RecvDepth: depth})), "too much to pin")
	runtime.ReadMemStats(&after)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
}

func TestAWritableMappingOfAFileIsNeverRegisteredReadOnly(t *testing.T) {
	device.OnlyRXE(t, "the kernel refuses it")
	rxe.RequireGuest(t)
	ctx, h := oneHost(t)
	dir := t.TempDir()
	shell := func(script string) {
		out, err := exec.Command("sh", "-ec", script, dir).CombinedOutput()
		require.NoError(t, err, string(out))
	}
	// The guest has no disk. Unlike tmpfs, ramfs is told of each first write to a page, as ext4 is.
	shell(`mount -t ramfs none $0; truncate -s 4096 $0/data`)
	defer shell(`umount $0`)
	file, err := os.OpenFile(filepath.Join(dir, "data"), os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	mapping, err := syscall.Mmap(int(file.Fd()), 0, 4096, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	require.NoError(t, err)
	defer func() { require.NoError(t, syscall.Munmap(mapping)) }()

	a, b := h.Pair(t, nil, nil)
	region, err := a.Register(mapping)
	if err != nil || !onLinux61(t) { // later kernels must refuse
		cmtest.WantError(t, err, syscall.EFAULT, "file-backed", "tmpfs")
		return
	}
	defer region.Close()
	require.NoError(t, a.Read(ctx, region.Buffer(), share(t, b, noise(1, 4096), rc.RemoteRead), 0))
	wantBytes(t, mapping, noise(1, 4096))
}
