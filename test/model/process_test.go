package model_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// patience bounds each wait, on a busy machine or in the guest.
const patience = 2 * time.Minute

// A process is a C program on the model of the test.
type process struct {
	t     *testing.T
	cmd   *exec.Cmd
	ended chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// start gives the program an input that stays open, and makes it write each line at once.
func start(t *testing.T, program string, args ...string) *process {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	p := &process{t: t, cmd: exec.CommandContext(ctx, "stdbuf", append([]string{"-oL", program}, args...)...), ended: make(chan struct{})}
	t.Cleanup(cancel)
	p.cmd.Stdout, p.cmd.Stderr = p, p
	_, err := p.cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
	go func() {
		_ = p.cmd.Wait() // requireEnd looks at the status
		close(p.ended)
	}()
	t.Cleanup(func() {
		p.kill()
		if t.Failed() {
			t.Logf("%s %q printed:\n%s", program, args, p.printed())
		}
	})
	return p
}

func (p *process) Write(text []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(text)
}

func (p *process) printed() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // fails if it has ended
	<-p.ended
}

// await returns when the condition holds, and fails if the program ends before that.
func (p *process) await(what string, condition func() bool) {
	p.t.Helper()
	for !condition() {
		select {
		case <-p.ended:
			require.True(p.t, condition(), "the program ended before %s", what)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func (p *process) awaitOutput(pattern string) {
	p.t.Helper()
	want := regexp.MustCompile(pattern)
	p.await("it printed "+pattern, func() bool { return want.MatchString(p.printed()) })
}

// awaitListener does not connect, since these servers take the first connection for their client.
func (p *process) awaitListener(tcpPort int) {
	p.t.Helper()
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, tcpPort))
	p.await("it listened", func() bool {
		v4, _ := os.ReadFile("/proc/net/tcp")
		v6, _ := os.ReadFile("/proc/net/tcp6") // absent without IPv6
		return listening.Match(v4) || listening.Match(v6)
	})
}

// requireEnd waits for the program, which must succeed and have printed each pattern.
func (p *process) requireEnd(patterns ...string) {
	p.t.Helper()
	<-p.ended
	require.True(p.t, p.cmd.ProcessState.Success(), "%v", p.cmd.ProcessState)
	for _, pattern := range patterns {
		assert.Regexp(p.t, pattern, p.printed())
	}
}
