package main_test

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe/internal/image"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

var rxeGuest string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "rxe-guest-test-")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	rxeGuest = filepath.Join(dir, "rxe-guest")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", rxeGuest, ".").CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v\n%s", err, out))
	}
	_ = os.Unsetenv(vm.SharedEnv) // these tests boot their own guests
	m.Run()
}

// requireImage is rxe.Require for these tests, which stay on the host and boot their own guests.
func requireImage(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("boots guests of its own, and so runs in the full matrix")
	}
	im, err := image.Choose("", "")
	if err == nil {
		err = vm.Check(im)
	}
	if errors.Is(err, image.ErrNotPrepared) && !testenv.Strict() {
		t.Skipf("%v; run `make test`", err)
	}
	require.NoError(t, err)
}

// expect runs cmd, and checks its exit status and that its output has every wanted piece.
func expect(t *testing.T, cmd *exec.Cmd, wantStatus int, want ...string) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState, err)
	assert.Equal(t, wantStatus, cmd.ProcessState.ExitCode())
	for _, piece := range want {
		assert.Contains(t, string(out), piece)
	}
	require.False(t, t.Failed(), "%v printed:\n%s", cmd, out)
	return string(out)
}

func expectFile(t *testing.T, path, want string) {
	t.Helper()
	data, err := os.ReadFile(path)
	assert.NoError(t, err)
	assert.Contains(t, string(data), want)
}

func TestRunPassesStreamsStatusAndOnlyTheNamedFiles(t *testing.T) {
	requireImage(t)
	cmd := exec.Command(rxeGuest, "run", "-out", "kept", "sh", "-c",
		`cat; ls /sys/class/infiniband >&2; mkdir kept; echo "$1" >kept/file; echo changed >original; exit 42`, "sh", "it's here")
	cmd.Dir = t.TempDir()
	original := filepath.Join(cmd.Dir, "original")
	require.NoError(t, os.WriteFile(original, []byte("untouched"), 0o666))
	var stdout, stderr strings.Builder
	input := strings.Repeat("input\r\n\x00", 20_000)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	assert.EqualError(t, cmd.Run(), "exit status 42")
	assert.True(t, stdout.String() == input, "%d of %d bytes came back, or other ones", stdout.Len(), len(input))
	assert.Equal(t, "rxe0\n", stderr.String())
	expectFile(t, filepath.Join(cmd.Dir, "kept/file"), "it's here")
	expectFile(t, original, "untouched")
}

func TestKernelFaultFailsAProgramThatSucceeds(t *testing.T) {
	requireImage(t)
	cmd := exec.Command(rxeGuest, "run", "sh", "-c", "echo '<2>BUG: planted by the test' >/dev/kmsg")
	expect(t, cmd, 125, "the guest's kernel failed", "planted by the test")
}

func TestGuestThatHangsFails(t *testing.T) {
	requireImage(t)
	expect(t, exec.Command(rxeGuest, "run", "-timeout", "200ms", "sleep", "1000"), 125, "the guest hangs")
}

func TestGuestDiesWithItsParent(t *testing.T) {
	requireImage(t)
	cmd := exec.Command(rxeGuest, "run", "sh", "-c", "echo up; sleep 1000")
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	qemu := runningChildren(cmd.Process.Pid)
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
	require.NoError(t, err)
	require.Len(t, qemu, 1)
	for deadline := time.Now().Add(30 * time.Second); parentOf(qemu[0]) != ""; time.Sleep(10 * time.Millisecond) {
		require.False(t, time.Now().After(deadline), "%s outlived its parent", qemu[0])
	}
}

func runningChildren(parent int) (children []string) {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		if parentOf(process) == strconv.Itoa(parent) {
			children = append(children, process)
		}
	}
	return children
}

// parentOf returns "" for a process that has ended.
func parentOf(process string) string {
	data, _ := os.ReadFile(process + "/stat")
	stat := string(data)
	fields := strings.Fields(stat[strings.LastIndex(stat, ")")+1:])
	if len(fields) < 2 || fields[0] == "Z" {
		return ""
	}
	return fields[1]
}

func TestBadArgumentsAreNamed(t *testing.T) {
	for _, c := range []struct {
		args   string
		status int
		want   string
	}{
		{"", 2, "usage:"},
		{"run", 2, "usage:"},
		{"share", 2, "usage:"},
		{"share -timeout 1s true", 2, "usage:"},
		{"boot", 2, "usage:"},
		{"prepare extra", 2, "usage:"},
		{"prepare -arch mips", 125, "no guest for mips"},
		{"prepare -kernel /no/such/vmlinuz", 125, "neither a series"},
	} {
		expect(t, exec.Command(rxeGuest, strings.Fields(c.args)...), c.status, c.want)
	}
}
