package main

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

var program string

func TestMain(m *testing.M) {
	program = cmtest.BuildProgram("cmd/scm-pingpong")
	device.Main(m, device.Model(model.Config{Devices: []model.LinkLayer{model.RoCE, model.InfiniBand}}))
}

// eachManager is [cmtest.Each] for the command's logic. The short matrix runs a manager on the model if it
// can, and else on one kernel. TestFullCheckPassesOnEveryPort runs every manager and mode on both.
func eachManager(t *testing.T, test func(t *testing.T, m cmtest.Manager)) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		if m.OnlyRXE == "" {
			device.Logic(t)
		}
		device.OneKernel(t, "it is about the command")
		test(t, m)
	})
}

// output is a buffer that can be read while a process writes to it.
type output struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.String()
}

// instance is one run of the command.
type instance struct {
	t              *testing.T
	stdout, stderr output
	cmd            *exec.Cmd // nil in this process
	interrupt      func()
	ended          chan struct{}
	status         int
}

// A loaded machine must not look like a silent peer. A later flag overrides it.
const patient = "--timeout 2m "

// serving returns the flags of a server on a free port. The model has two devices, so there it names one.
func serving(t *testing.T) string {
	if link := device.Require(t); device.OnModel() {
		return "-p 0 -d " + link.Name + " "
	}
	return "-p 0 "
}

// newInstance logs the output of the run if the test fails.
func newInstance(t *testing.T, line string) *instance {
	p := &instance{t: t, ended: make(chan struct{})}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("scm-pingpong %s\nstdout: %s\nstderr: %s", line, &p.stdout, &p.stderr)
		}
	})
	return p
}

// spawn runs the static binary.
func spawn(t *testing.T, line string) *instance {
	t.Helper()
	p := newInstance(t, line)
	p.start(exec.Command(program, strings.Fields(patient+line)...))
	return p
}

func (p *instance) start(cmd *exec.Cmd) {
	p.t.Helper()
	p.cmd, cmd.Stdout = cmd, &p.stdout
	if cmd.Stderr == nil {
		cmd.Stderr = &p.stderr
	}
	require.NoError(p.t, cmd.Start())
	p.interrupt = func() { require.NoError(p.t, cmd.Process.Signal(os.Interrupt)) }
	go func() {
		_ = cmd.Wait()
		p.status = cmd.ProcessState.ExitCode()
		close(p.ended)
	}()
	p.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-p.ended
	})
}

// embed runs the command in this process, where the race detector and the leak
// check see it.
func embed(t *testing.T, line string) *instance {
	p := newInstance(t, line)
	ctx, cancel := context.WithCancel(context.Background())
	p.interrupt = cancel
	go func() {
		p.status = run(ctx, strings.Fields(patient+line), &p.stdout, &p.stderr)
		close(p.ended)
	}()
	t.Cleanup(func() {
		cancel()
		<-p.ended
	})
	return p
}

// exits waits for the end, which must have the status and those messages.
func (p *instance) exits(status int, messages ...string) *instance {
	p.t.Helper()
	select {
	case <-p.ended:
	case <-cmtest.Context(p.t).Done():
		require.FailNow(p.t, "the command has not ended")
	}
	require.Equal(p.t, status, p.status, "the exit status")
	for _, message := range messages {
		require.Contains(p.t, p.stderr.String(), message)
	}
	return p
}

// awaits waits for a match in the output, and returns its last group.
func (p *instance) awaits(o *output, pattern string) string {
	p.t.Helper()
	var match []string
	re := regexp.MustCompile(pattern)
	cmtest.Eventually(p.t, "the output has "+pattern, func() bool {
		select {
		case <-p.ended:
			require.Regexp(p.t, re, o.String(), "the command has ended")
		default:
		}
		match = re.FindStringSubmatch(o.String())
		return match != nil
	})
	return match[len(match)-1]
}

// target returns the arguments by which a client reaches this server.
func (p *instance) target() string {
	p.t.Helper()
	return " " + device.Require(p.t).Addr.String() + " -p " + p.awaits(&p.stderr, `listening on \S*:(\d+)[ /]`) + " "
}

// decode reads standard output, which must be one JSON value.
func decode[T any](p *instance) (value T) {
	p.t.Helper()
	require.NoError(p.t, json.Unmarshal([]byte(p.stdout.String()), &value))
	return value
}

// verified waits for a client with --json that has done that many iterations.
func (p *instance) verified(iters int) result {
	p.t.Helper()
	r := decode[result](p.exits(exitOK))
	require.True(p.t, r.Verified)
	require.Equal(p.t, iters, r.Iters)
	assert.Empty(p.t, r.Error)
	assert.False(p.t, r.Interrupted)
	assert.Positive(p.t, r.RTT.Min)
	assert.IsNonDecreasing(p.t, []float64{r.RTT.Min, r.RTT.P50, r.RTT.P99, r.RTT.Max})
	assert.IsNonDecreasing(p.t, []float64{r.RTT.Min, r.RTT.Mean, r.RTT.Max})
	return r
}
