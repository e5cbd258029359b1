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
}

func TestBuffersBeyondTheMemlockLimitAreRefused(t *testing.T) {
	device.OneKernel(t, "it is slow")
	device.OnlyRXE(t, "it becomes another user")
	rxe.RequireGuest(t)
	role := device.Start(t, "prepare too much")
	assert.Regexp(t, "MaxMessage 1073741824.*RLIMIT_MEMLOCK is 8388608", role.ReadLine())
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
	device.OnlyFull(t, "it makes a file system")
	rxe.RequireGuest(t)
	ctx, h := oneHost(t)
	dir := t.TempDir()
	shell := func(script string) {
		out, err := exec.Command("sh", "-ec", script, dir).CombinedOutput()
		require.NoError(t, err, string(out))
	}
	shell(`modprobe -a loop ext4 crc32c_generic; truncate -s 8M $0.img; mkfs.ext4 -q -O ^has_journal $0.img
		mount -o loop $0.img $0; truncate -s 4096 $0/data`)
	defer shell(`umount $0`)
	file, err := os.OpenFile(filepath.Join(dir, "data"), os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	mapping, err := syscall.Mmap(int(file.Fd()), 0, 4096, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	require.NoError(t, err)
	defer func() { require.NoError(t, syscall.Munmap(mapping)) }()

	a, b := h.Pair(t, nil, nil)
	region, err := a.Register(mapping)
	if err != nil { // which depends on the kernel's version
		cmtest.WantError(t, err, syscall.EFAULT, "file-backed", "tmpfs")
		return
	}
	defer region.Close()
	require.NoError(t, a.Read(ctx, region.Buffer(), share(t, b, noise(1, 4096), rc.RemoteRead), 0))
	wantBytes(t, mapping, noise(1, 4096))
}
