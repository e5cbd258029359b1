package interop_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

// buildOnHost has build write a program into the user's cache, and leaves the
// path or the failure in the environment, for the guest, where compiling is slow.
func buildOnHost(name string, build func(output string) *exec.Cmd) {
	if rxe.InGuest() || os.Getenv(builtEnv(name)) != "" {
		return
	}
	path, err := buildInCache(name, build)
	if err != nil {
		path = fmt.Sprintf("building %s: %v", name, err)
	}
	_ = os.Setenv(builtEnv(name), path)
}

func builtEnv(name string) string { return "PURERDMA_BUILT_" + strings.ReplaceAll(name, "-", "_") }

func buildInCache(name string, build func(output string) *exec.Cmd) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "purerdma", "programs")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	output := filepath.Join(dir, fmt.Sprintf("%s.%d", name, os.Getpid()))
	defer func() { _ = os.Remove(output) }()
	if text, err := build(output).CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, text)
	}
	// Named for its content, it is never replaced under a guest that runs it.
	program, err := os.ReadFile(output)
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, fmt.Sprintf("%s-%.8x", name, sha256.Sum256(program)))
	if err := os.Link(output, path); err != nil && !errors.Is(err, os.ErrExist) {
		return "", err
	}
	return path, nil
}

func builtProgram(t *testing.T, name string) string {
	t.Helper()
	path := os.Getenv(builtEnv(name))
	if !filepath.IsAbs(path) {
		t.Fatalf("%s was not built on the host: %s", name, path)
	}
	return path
}
