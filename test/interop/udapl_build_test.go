package interop_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/rxe"
)

// buildOnHost has build write a program beside the test binary, where go
// test removes it. The path or the failure goes in the environment, for the
// guest, where compiling is slow.
func buildOnHost(name string, build func(output string) *exec.Cmd) {
	if rxe.InGuest() || os.Getenv(builtEnv(name)) != "" {
		return
	}
	path, err := buildBesideTest(name, build)
	if err != nil {
		path = fmt.Sprintf("building %s: %v", name, err)
	}
	_ = os.Setenv(builtEnv(name), path)
}

func builtEnv(name string) string { return "PURERDMA_BUILT_" + strings.ReplaceAll(name, "-", "_") }

func buildBesideTest(name string, build func(output string) *exec.Cmd) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	output := self + "." + name
	if text, err := build(output).CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, text)
	}
	return output, nil
}

func builtProgram(t *testing.T, name string) string {
	t.Helper()
	path := os.Getenv(builtEnv(name))
	require.True(t, filepath.IsAbs(path), "%s was not built on the host: %s", name, path)
	return path
}
