package hosts_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func TestInABareRoot(t *testing.T) {
	sameOnEveryKernel(t)
	runSituations(t, []situation{
		{"as root", nil, func(t *testing.T, links []rxe.Link) {
			entries, err := os.ReadDir("/")
			require.NoError(t, err)
			require.Len(t, entries, 2)
			require.Equal(t, "dev", entries[0].Name())
			require.Equal(t, testProgram, entries[1].Name())
			works(t, links)
		}},
		{"as nobody", []fitting{asNobody}, func(t *testing.T, links []rxe.Link) {
			expectPowerless(t)
			works(t, links)
		}},
		{"as nobody by the write route", []fitting{asNobody}, func(t *testing.T, _ []rxe.Link) {
			a := open(t, "", &scm.Config{CommandRoute: uverbs.RouteWrite})
			require.NoError(t, exchange(t, a, a, "localhost"))
		}},
	})
}

func expectPowerless(t *testing.T) {
	t.Helper()
	var sets [2]unix.CapUserData
	require.NoError(t, unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]))
	require.Equal(t, nobody, os.Geteuid())
	require.Equal(t, [2]unix.CapUserData{}, sets)
}

func dropPrivileges(t *testing.T) {
	t.Helper()
	require.NoError(t, errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody)))
	expectPowerless(t)
}

func TestDroppingPrivileges(t *testing.T) {
	sameOnEveryKernel(t)
	byWrite := &scm.Config{CommandRoute: uverbs.RouteWrite}
	explanation := []string{"write()", "credentials", "use the ioctl route, or start the process as its final user"}
	connectBoth := func(t *testing.T, a *scm.Adapter) (runs []pingPong) {
		for _, connect := range transports {
			run, err := connect(t, a, a, "localhost")
			require.NoError(t, err)
			require.NoError(t, run())
			runs = append(runs, run)
		}
		return runs
	}
	runSituations(t, []situation{
		{"before opening", nil, func(t *testing.T, links []rxe.Link) {
			dropPrivileges(t)
			works(t, links)
		}},
		{"after opening a node that only root may", []fitting{withNodeMode(0o600, 0)}, func(t *testing.T, _ []rxe.Link) {
			a := open(t, "", nil)
			runs := connectBoth(t, a)
			dropPrivileges(t)
			for _, run := range runs {
				require.NoError(t, run())
			}
			require.NoError(t, exchange(t, a, a, "localhost"))
		}},
		{"before opening by the write route", nil, func(t *testing.T, _ []rxe.Link) {
			// Each thread gets credentials of its own, and only the opener's serve.
			// A locked thread starts no others, which would share them.
			runtime.LockOSThread()
			dropPrivileges(t)
			a := open(t, "", byWrite)
			expect(t, onSpareThread(func() error { return exchange(t, a, a, "localhost") }), fs.ErrPermission, explanation...)
		}},
		{"after opening by the write route", nil, func(t *testing.T, _ []rxe.Link) {
			a, err := scm.Open("", byWrite)
			require.NoError(t, err)
			runs := connectBoth(t, a)
			dropPrivileges(t)
			for _, run := range runs {
				expect(t, run(), fs.ErrPermission, explanation...)
			}
			expect(t, exchange(t, a, a, "localhost"), fs.ErrPermission, explanation...)
			assert.ErrorIs(t, a.Close(), fs.ErrPermission)
		}},
	})
}

func TestMemlock(t *testing.T) {
	sameOnEveryKernel(t)
	tooLow := func(limit int, errno error) func(*testing.T, []rxe.Link) {
		return func(t *testing.T, _ []rxe.Link) {
			words := []string{
				fmt.Sprintf("RLIMIT_MEMLOCK is %d bytes", limit), "`ulimit -l`", "LimitMEMLOCK=", "`--ulimit memlock=-1`",
			}
			a := open(t, "", nil)
			_, err := a.PD().Register(make([]byte, 100_000), 0)
			expect(t, err, errno, append(words, "register 100000 bytes")...)
			for _, connect := range transports {
				_, err := connect(t, a, a, "localhost")
				expect(t, err, errno, words...)
			}
			assert.Zero(t, a.Stats().Objects.PinnedBytes)

			var raised unix.Rlimit
			require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &raised))
			raised.Cur = raised.Max
			require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &raised))
			require.NoError(t, exchange(t, a, a, "localhost"))
		}
	}
	withIPCLock := func(b *box) { b.attr.AmbientCaps = []uintptr{unix.CAP_IPC_LOCK} }
	runSituations(t, []situation{
		{"low", []fitting{asNobody, withMemlock(16 << 10)}, tooLow(16<<10, unix.ENOMEM)},
		{"zero", []fitting{asNobody, withMemlock(0)}, tooLow(0, unix.EPERM)},
		{"zero with CAP_IPC_LOCK", []fitting{asNobody, withMemlock(0), withIPCLock}, works},
		{"used up", []fitting{asNobody, withMemlock(64 << 10)}, func(t *testing.T, _ []rxe.Link) {
			pd := open(t, "", nil).PD()
			_, err := pd.Register(make([]byte, 64<<10), 0)
			require.NoError(t, err)
			_, err = pd.Register(make([]byte, 1), 0)
			expect(t, err, unix.ENOMEM, "RLIMIT_MEMLOCK is 65536 bytes", "65536 are pinned")
		}},
	})
}
