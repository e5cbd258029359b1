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

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

var program string

func TestMain(m *testing.M) {
	program = cmtest.BuildProgram("cmd/scm-pingpong")
	rxe.Main(m)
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
	line           string
	stdout, stderr output
	cmd            *exec.Cmd // nil in this process
	interrupt      func()
	ended          chan struct{}
	status         int
}

// A loaded machine must not look like a silent peer. A later flag overrides it.
const patient = "--timeout 2m "

func newInstance(t *testing.T, line string) *instance {
	return &instance{t: t, line: line, ended: make(chan struct{})}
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
	cmtest.Check(p.t, cmd.Start())
	p.interrupt = func() { cmtest.Check(p.t, cmd.Process.Signal(os.Interrupt)) }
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

func (p *instance) fatalf(format string, args ...any) {
	p.t.Helper()
	p.t.Logf("scm-pingpong %s\nstdout: %s\nstderr: %s", p.line, &p.stdout, &p.stderr)
	p.t.Fatalf(format, args...)
}

// exits waits for the end, which must have the status and those messages.
func (p *instance) exits(status int, messages ...string) *instance {
	p.t.Helper()
	select {
	case <-p.ended:
	case <-cmtest.Context(p.t).Done():
		p.fatalf("it has not ended")
	}
	if p.status != status {
		p.fatalf("the exit status is %d, not %d", p.status, status)
	}
	for _, message := range messages {
		if !strings.Contains(p.stderr.String(), message) {
			p.fatalf("it has not said %q", message)
		}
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
			if !re.MatchString(o.String()) {
				p.fatalf("it has ended without %q", pattern)
			}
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
	return " " + rxe.Require(p.t).Addr.String() + " -p " + p.awaits(&p.stderr, `listening on \S*:(\d+) `) + " "
}

// decode reads standard output, which must be one JSON value.
func decode[T any](p *instance) (value T) {
	p.t.Helper()
	if err := json.Unmarshal([]byte(p.stdout.String()), &value); err != nil {
		p.fatalf("%v", err)
	}
	return value
}

// verified waits for a client with --json that has done that many iterations.
func (p *instance) verified(iters int) result {
	p.t.Helper()
	r := decode[result](p.exits(exitOK))
	if !r.Verified || r.Iters != iters || r.Error != "" || r.Interrupted {
		p.fatalf("want %d verified iterations", iters)
	}
	if s := r.RTT; s.Min <= 0 || s.P50 < s.Min || s.P99 < s.P50 || s.Max < s.P99 || s.Mean < s.Min || s.Mean > s.Max {
		p.fatalf("the times are out of order")
	}
	return r
}
