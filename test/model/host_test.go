package model_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe"
)

// publicCopy copies a program to where every user can run it.
func publicCopy(t *testing.T, path string) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "purerdma-model-")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	program, err := os.ReadFile(path)
	require.NoError(t, err)
	path = filepath.Join(dir, filepath.Base(path))
	require.NoError(t, os.WriteFile(path, program, 0o700))
	require.NoError(t, os.Chmod(path, 0o755))
	require.NoError(t, os.Chmod(dir, 0o755))
	return path
}

func TestRunsWithoutRoot(t *testing.T) {
	const nobody = 65534
	program := publicCopy(t, requireBuilt(t, "verify"))
	for _, name := range []string{"rc", "memlock"} {
		cmd := model.Command(roce.on(model.Config{}), program, verifyArgs(roce, model.Config{}, name)...)
		cmd.Dir = "/"
		if os.Geteuid() == 0 {
			cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		}
		requireSuccess(t, cmd)
	}
}

// forbidNamespaces makes the command run in a user namespace that allows no network namespace.
func forbidNamespaces(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	cmd.Path = "/bin/sh"
	cmd.Args = slices.Concat([]string{"sh", "-c", `echo 0 >/proc/sys/user/max_net_namespaces && exec "$@"`, "sh", self}, cmd.Args[1:])
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
}

func TestForbiddingHostIsNamed(t *testing.T) {
	device.Logic(t)
	cmd := model.Command(model.Config{}, "true")
	forbidNamespaces(t, cmd)
	out, _ := cmd.CombinedOutput()
	assert.Equal(t, model.ExitUnsupported, cmd.ProcessState.ExitCode())
	assert.Contains(t, string(out), "this host cannot run the model: new user, mount and network namespaces")
}

func TestForbiddingHostUsesTheGuest(t *testing.T) {
	if !device.Full() || rxe.InGuest() {
		t.Skip("boots a guest of its own")
	}
	if !testenv.Strict() {
		t.Skip("needs the guest, which only " + testenv.StrictVariable + " promises")
	}
	cmd := exec.Command("/proc/self/exe", "-test.v", "-test.run=^TestPayloadsArrive$")
	forbidNamespaces(t, cmd)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Contains(t, string(out), "--- PASS: TestPayloadsArrive/RoCE/rc")
}

func TestNothingOutlivesTheProgram(t *testing.T) {
	device.Logic(t)
	status, output := runModel(t, model.Command(model.Config{}, "sh", "-c", "sleep 1000 >&- 2>&- & printf $!; exit 7"))
	assert.Equal(t, 7, status)
	pid, err := strconv.Atoi(output)
	require.NoError(t, err)
	assert.NoDirExists(t, "/proc/"+strconv.Itoa(pid))
}
