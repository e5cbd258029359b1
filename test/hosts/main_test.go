// Package hosts_test puts the library and the command on hosts and in containers
// that lack something, and holds each error to its cause and its remedy.
package hosts_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

const (
	// programsEnv is the directory of the static programs.
	programsEnv = "PURERDMA_HOSTS_PROGRAMS"
	// boxedEnv marks a test binary in a box, and holds the box's links as JSON.
	boxedEnv = "PURERDMA_HOSTS_BOXED"

	testProgram = "hosts.test"
	command     = "scm-pingpong"
)

func TestMain(m *testing.M) {
	switch {
	case os.Getenv(boxedEnv) != "":
		os.Exit(m.Run())
	case !rxe.InGuest():
		if err := buildPrograms(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	default:
		// A shared guest may hold the copies that an earlier run installed.
		for _, program := range []string{testProgram, command} {
			_ = os.Remove(filepath.Join(memory, program))
		}
	}
	rxe.Main(m)
}

// buildPrograms builds the command and a twin of this test binary, which itself
// needs libc whenever cgo is on. They go into the checkout's bin, where the next
// run finds them up to date.
func buildPrograms() error {
	dir, err := filepath.Abs("../../bin/hosts")
	if err != nil {
		return err
	}
	for _, args := range [][]string{
		{"test", "-c", "-vet=off", "-o", filepath.Join(dir, testProgram), "."},
		{"build", "-o", filepath.Join(dir, command), "../../cmd/" + command},
	} {
		cmd := exec.Command("go", args...)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS=-buildvcs=false -ldflags=-s")
		if out, err := cmd.CombinedOutput(); err != nil {
			return errors.Join(fmt.Errorf("%v: %w", cmd, err), errors.New(string(out)))
		}
	}
	return os.Setenv(programsEnv, dir)
}
