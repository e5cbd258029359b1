package main_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	int3      = "[    0.9] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI"
	bootsAnew = "so it boots again"
)

// withDyingQEMU returns a command that runs a program in a guest. The first deaths boots print
// console and end.
func withDyingQEMU(t *testing.T, deaths int, console string) *exec.Cmd {
	t.Helper()
	name := map[string]string{"amd64": "qemu-system-x86_64", "arm64": "qemu-system-aarch64"}[runtime.GOARCH]
	qemu, err := exec.LookPath(name)
	require.NoError(t, err)
	dir := t.TempDir()
	script := fmt.Appendf(nil, `#!/bin/sh
		echo >>"$0.boots"
		[ "$(wc -l <"$0.boots")" -le %d ] || exec %q "$@"
		echo '%s'`, deaths, qemu, console)
	require.NoError(t, os.WriteFile(filepath.Join(dir, name), script, 0o755))
	cmd := exec.Command(rxeGuest, "run", "echo", "the program ran")
	cmd.Env = append(os.Environ(), "PATH="+dir+":"+os.Getenv("PATH"))
	return cmd
}

func TestKernelThatQEMUKillsAtBootIsBootedAgain(t *testing.T) {
	requireImage(t)
	expect(t, withDyingQEMU(t, 2, int3), 0, bootsAnew, "the program ran")
}

func TestOtherDeathsAreNotBootedAgain(t *testing.T) {
	requireImage(t)
	for name, c := range map[string]struct {
		console string
		reboots int
	}{
		"another fault":             {"Oops: 0000 [#1] PREEMPT SMP NOPTI", 0},
		"int3 after another fault":  {"BUG: planted\n" + int3, 0},
		"int3 once the agent is up": {"agent: ready\n" + int3, 0},
		"int3 every time":           {int3, 3},
	} {
		t.Run(name, func(t *testing.T) {
			out := expect(t, withDyingQEMU(t, 100, c.console), 125, "the guest's kernel failed")
			assert.Equal(t, c.reboots, strings.Count(out, bootsAnew))
		})
	}
}
