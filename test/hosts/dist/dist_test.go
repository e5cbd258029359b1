// Package dist_test checks the two ways in which the command reaches its users.
package dist_test

import (
	"bytes"
	"debug/elf"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/testenv"
)

const (
	module  = "github.com/purerdma/purerdma"
	version = "v0.1.0"
)

func run(t *testing.T, dir string, env []string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = slices.Concat(os.Environ(), []string{"GOWORK=off", "GOFLAGS=", "MAKEFLAGS="}, env)
	out, err := cmd.Output()
	require.NoError(t, err, "%v: %v\n%s%s", args, err, out, &stderr)
	return strings.TrimSpace(string(out))
}

// copyCheckout copies the sources as they are now, committed or not.
func copyCheckout(t *testing.T) string {
	t.Helper()
	checkout, dir := os.DirFS("../../.."), t.TempDir()
	require.NoError(t, fs.WalkDir(checkout, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (path == ".git" || path == "bin" || path == "dist"):
			return fs.SkipDir
		case entry.IsDir():
			return os.MkdirAll(filepath.Join(dir, path), 0o755)
		case path == ".git" || !entry.Type().IsRegular():
			return nil
		}
		data, err := fs.ReadFile(checkout, path)
		if err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(dir, path), data, 0o644)
	}))
	return dir
}

func expectStatic(t *testing.T, path string, machine elf.Machine) {
	t.Helper()
	file, err := elf.Open(path)
	require.NoError(t, err)
	defer file.Close()
	assert.Equal(t, machine, file.Machine, "%s is for %v", path, file.Machine)
	for _, prog := range file.Progs {
		assert.NotEqual(t, elf.PT_INTERP, prog.Type)
		assert.NotEqual(t, elf.PT_DYNAMIC, prog.Type)
	}
}

func TestDistIsStaticAndReproducible(t *testing.T) {
	device.OnlyFull(t, "it builds the command anew")
	// The second builder has another directory, and habits that must not show.
	habits := []string{"TZ=Asia/Tokyo", "CGO_ENABLED=1", "GOAMD64=v3", "GOARM64=v9.0"}
	if testenv.Soak() {
		habits = append(habits, "GOCACHE="+t.TempDir())
	}
	var sums []string
	for _, env := range [][]string{nil, habits} {
		dir := copyCheckout(t)
		run(t, dir, env, "make", "dist", "VERSION="+version)
		dir = filepath.Join(dir, "dist")
		const verified = "scm-pingpong-linux-amd64: OK\nscm-pingpong-linux-arm64: OK"
		assert.Equal(t, verified, run(t, dir, []string{"LC_ALL=C"}, "sha256sum", "--check", "SHA256SUMS"))
		expectStatic(t, filepath.Join(dir, "scm-pingpong-linux-amd64"), elf.EM_X86_64)
		expectStatic(t, filepath.Join(dir, "scm-pingpong-linux-arm64"), elf.EM_AARCH64)
		sums = append(sums, run(t, dir, nil, "cat", "SHA256SUMS"))
	}
	assert.Equal(t, sums[1], sums[0])
}

// publish makes a tagged repository of the checkout, and returns the environment of a stranger
// whose go command finds the module there, and who has nothing but home.
func publish(t *testing.T, home string) (repository string, env []string) {
	repository = copyCheckout(t)
	// git may use local files only, and takes the module's URL for the repository.
	git := []string{
		"GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
	}
	run(t, repository, git, "sh", "-ec", "git init -q; git add .; "+
		"git -c user.name=test -c user.email=test@example.invalid commit -qm release; git tag "+version)

	// The dependencies come from this machine's module cache, into a new one.
	run(t, ".", nil, "go", "mod", "download")
	return repository, append(git,
		"GOPROXY=file://"+run(t, ".", nil, "go", "env", "GOMODCACHE")+"/cache/download", "GONOPROXY="+module,
		"GOSUMDB=off", "GOTOOLCHAIN=local", "GOMODCACHE="+filepath.Join(home, "modules"), "GOBIN="+home, "CGO_ENABLED=0",
		"GOFLAGS=-modcacherw",
	)
}

func TestGoInstallFromAGitURL(t *testing.T) {
	device.OnlyFull(t, "it builds the command anew")
	home := t.TempDir()
	repository, env := publish(t, home)
	run(t, home, env, "go", "install", "-trimpath", module+"/cmd/scm-pingpong@latest")

	require.NoError(t, os.RemoveAll(repository))
	require.NoError(t, os.RemoveAll(filepath.Join(home, "modules")))
	assert.Contains(t, run(t, home, nil, "./scm-pingpong", "--version"), version)
}

func TestAnotherModuleGetsTheLibraryAndTheHarness(t *testing.T) {
	device.OnlyFull(t, "it builds the library anew and boots a guest")
	home, dir := t.TempDir(), t.TempDir()
	_, env := publish(t, home)
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/stranger")))
	run(t, dir, env, "go", "mod", "init", "stranger")
	run(t, dir, env, "go", "get", module+"/scm", module+"/test/rxe")

	linked := run(t, dir, env, "go", "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}", module+"/scm", module+"/test/rxe")
	assert.Subset(t, []string{module, "golang.org/x/sys", "github.com/vishvananda/netlink", "github.com/vishvananda/netns"}, strings.Fields(linked))

	if !testenv.Strict() {
		t.Skip("the rest needs the guest, which `make test-full` prepares")
	}
	env = append(env, "PURERDMA_SHARED_GUEST=")
	run(t, dir, env, "go", "run", module+"/test/rxe/cmd/rxe-guest", "prepare")
	assert.Contains(t, run(t, dir, env, "go", "test", "-v"), "--- PASS: TestEcho")
}
