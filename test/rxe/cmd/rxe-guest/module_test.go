package main_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// scratchModule makes a module that requires this one, and returns a way to run go in it.
func scratchModule(t *testing.T) (dir string, goCommand func(args ...string) *exec.Cmd) {
	t.Helper()
	checkout, err := filepath.Abs("../../../..")
	require.NoError(t, err)
	dir = t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/scratch")))
	sums, err := os.ReadFile(filepath.Join(checkout, "go.sum"))
	require.NoError(t, err)
	const ours = "github.com/purerdma/purerdma"
	module := fmt.Appendf(nil, "module scratch\ngo 1.26.0\nrequire %s v0.0.0\nreplace %s => %q\n", ours, ours, checkout)
	for name, data := range map[string][]byte{"go.mod": module, "go.sum": sums} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o644))
	}
	return dir, func(args ...string) *exec.Cmd {
		cmd := exec.Command("go", args...)
		cmd.Dir = dir
		cmd.Env = append(os.Environ(), "GOFLAGS=-mod=mod -buildvcs=false", "GOWORK=off")
		return cmd
	}
}

func TestAnotherModulesTestsRunInTheGuest(t *testing.T) {
	requireImage(t)
	dir, goCommand := scratchModule(t)
	expect(t, goCommand("run", "github.com/purerdma/purerdma/test/rxe/cmd/rxe-guest", "prepare"), 0)

	cmd := goCommand("test", "-p=2", "-v", "-run=Chosen", "-coverprofile=cover.out", "./failing", "./passing", "-word", "two words")
	cmd.Env = append(cmd.Env, "PURERDMA_STRICT=1")
	expect(t, cmd, 1,
		`rxe0 "two words" "from the host\n" 42`, "ok  \tscratch/passing", "coverage: 100.0%",
		"failing on rxe0 with two words", "FAIL\tscratch/failing")
	expectFile(t, filepath.Join(dir, "cover.out"), "scratch/passing/double.go:4.24,4.40 1 1")
	expectFile(t, filepath.Join(dir, "passing/testdata/golden.txt"), "from the guest")
}

func TestWithoutAGuestTestsSkipUnlessThatIsForbidden(t *testing.T) {
	dir, goCommand := scratchModule(t)
	expect(t, goCommand("test", "-c", "./failing"), 0)
	without := func(env ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(dir, "failing.test"), "-test.v")
		cmd.Env = append(env, "PURERDMA_CACHE="+t.TempDir(), "PATH="+os.Getenv("PATH"))
		return cmd
	}
	expect(t, without(), 0, "--- SKIP", "make test")
	expect(t, without("PURERDMA_STRICT=1"), 1, "--- FAIL", "forbids a skip")
	expect(t, without("PURERDMA_KERNEL=6.1"), 1, "not prepared", "rxe-guest prepare")
}
