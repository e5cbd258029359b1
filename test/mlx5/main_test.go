// Package mlx5_test tests the mlx5 provider on the ConnectX model, above all
// against Debian's libmlx5. docs/mlx5.md says what that shows.
//
// One model cannot run inside another, so the tests stay outside and run this
// binary again under each model that they need.
package mlx5_test

import (
	"encoding/gob"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/uverbs"
)

// The first arguments that give this binary another job than to test.
const (
	roleInterpreter = "interpret" // followed by the number of a command route
	roleProgram     = "run-program"
)

var (
	self   string // this binary
	builds string // a directory for the programs that the tests build
)

func TestMain(m *testing.M) {
	log.SetFlags(0)
	var err error
	switch role := strings.Join(os.Args[1:min(2, len(os.Args))], ""); role {
	case roleInterpreter:
		var route int
		route, err = strconv.Atoi(os.Args[2])
		interpret(uverbs.CommandRoute(route))
	case roleProgram:
		var plan plan
		err = gob.NewDecoder(os.Stdin).Decode(&plan)
		if err == nil {
			err = gob.NewEncoder(os.Stdout).Encode(runProgram(plan))
		}
	default:
		err = runTests(m)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func runTests(m *testing.M) (err error) {
	self, err = os.Executable()
	if err != nil {
		return err
	}
	if !model.Inside() {
		builds, err = os.MkdirTemp("", "mlx5-test")
		if err != nil {
			return err
		}
		defer os.RemoveAll(builds) //nolint:errcheck // it is temporary
	}
	m.Run()
	return nil
}

// compiled returns a function that builds a C program of testdata, once.
func compiled(name string) func(testing.TB) string {
	build := sync.OnceValues(func() ([]byte, error) {
		return exec.Command("cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", filepath.Join(builds, name),
			filepath.Join("testdata", name+".c"), "-libverbs", "-lmlx5").CombinedOutput()
	})
	return func(t testing.TB) string {
		t.Helper()
		output, err := build()
		if err != nil {
			testenv.Lack(t, "needs a C compiler and libibverbs-dev, which `make test` installs: "+err.Error()+"\n"+string(output))
		}
		return filepath.Join(builds, name)
	}
}

// finished ends the test if the host cannot run the model, or the command failed.
func finished(t testing.TB, cmd *exec.Cmd, err error, output string) {
	t.Helper()
	if cmd.ProcessState.ExitCode() == model.ExitUnsupported {
		testenv.Lack(t, output)
	}
	require.NoError(t, err, output)
}

// underModel reports whether the test runs under a model. If it does not, this
// runs it again under one, and the caller must return.
func underModel(t *testing.T, config model.Config) bool {
	t.Helper()
	if model.Inside() {
		return true
	}
	t.Parallel()
	cmd := rerun(t, config)
	output, err := cmd.CombinedOutput()
	finished(t, cmd, err, string(output))
	require.Contains(t, string(output), "--- PASS: "+t.Name()+" ")
	return false
}

func rerun(t *testing.T, config model.Config) *exec.Cmd {
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	return model.Command(config, self, "-test.v", "-test.timeout=5m", "-test.run="+pattern)
}

// awaitSleepers returns when count goroutines sleep on the CQ, which is then armed.
func awaitSleepers(cq *uverbs.CQ, count int) {
	for verbs.LaneOf(cq).Sleepers() < count {
		time.Sleep(100 * time.Microsecond)
	}
}
