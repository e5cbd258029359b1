package rxe

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/purerdma/purerdma/test/rxe/internal/remote"
)

// processPatience bounds every wait for a process, so that a stuck one fails its own test.
const processPatience = 2 * time.Minute

// A Process is a role or a command that a test has started, here or on the other guest. It is
// killed, with its children, when the test ends. If the test failed, its standard error is logged.
//
// Read, Write, CloseStdin and Stderr may be called from any goroutine, with one reader at a time.
// The other methods fail the test when they cannot do their work or have waited two minutes, so
// they belong on the test's own goroutine.
type Process struct {
	t              testing.TB
	name           string
	process        *remote.Process
	stdout, stderr *backlog
	lines          *bufio.Reader
}

func start(t testing.TB, client *remote.Client, name string, cmd remote.Command) *Process {
	t.Helper()
	p := &Process{t: t, name: name, stdout: newBacklog(), stderr: newBacklog()}
	p.lines = bufio.NewReader(p.stdout)
	p.must("starting", func(ctx context.Context) (err error) {
		p.process, err = client.Start(ctx, cmd, p.stdout, p.stderr)
		return err
	})
	go func() {
		_, err := p.process.Wait(context.Background())
		if err == nil {
			err = io.EOF
		}
		p.stdout.end(err)
	}()
	t.Cleanup(func() {
		p.Kill()
		if text := p.Stderr(); t.Failed() && text != "" {
			t.Logf("standard error of %q:\n%s", name, text)
		}
	})
	return p
}

func (p *Process) must(doing string, step func(context.Context) error) {
	p.t.Helper()
	ctx, cancel := context.WithTimeoutCause(context.Background(), processPatience, fmt.Errorf("gave up after %v", processPatience))
	defer cancel()
	if err := step(ctx); err != nil {
		p.t.Fatalf("%s %q: %v", doing, p.name, err)
	}
}

// Read reads the process's standard output, which is kept without limit until then.
func (p *Process) Read(data []byte) (int, error) { return p.lines.Read(data) }

// ReadLine returns the next line of standard output, without its newline.
func (p *Process) ReadLine() string {
	p.t.Helper()
	var line string
	p.must("reading a line from", func(ctx context.Context) (err error) {
		defer context.AfterFunc(ctx, func() { p.stdout.end(context.Cause(ctx)) })()
		line, err = p.lines.ReadString('\n')
		return err
	})
	return strings.TrimSuffix(line, "\n")
}

// Write writes to the process's standard input, and blocks while that pipe is full.
func (p *Process) Write(data []byte) (int, error) { return p.process.Write(data) }

// CloseStdin ends the process's standard input.
func (p *Process) CloseStdin() error { return p.process.Close() }

// Stderr returns all that the process has written to its standard error so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Signal signals the process and its children, unless it has ended. After SIGSTOP it returns once
// the process is frozen; SIGCONT thaws it.
func (p *Process) Signal(signal syscall.Signal) {
	p.t.Helper()
	p.must("signalling", func(ctx context.Context) error { return p.process.Signal(ctx, signal) })
}

// Kill sends SIGKILL and waits for the process to end.
func (p *Process) Kill() {
	p.t.Helper()
	p.Signal(syscall.SIGKILL)
	p.Wait()
}

// Wait returns the exit status, or 128 plus the number of the signal that ended the process.
// Its output can still be read.
func (p *Process) Wait() int {
	p.t.Helper()
	var status int
	p.must("waiting for", func(ctx context.Context) (err error) {
		status, err = p.process.Wait(ctx)
		return err
	})
	return status
}

// A backlog is a pipe whose writer never waits, so that output which nobody reads holds up no
// other process.
type backlog struct {
	changed *sync.Cond
	data    bytes.Buffer
	err     error
}

func newBacklog() *backlog { return &backlog{changed: sync.NewCond(new(sync.Mutex))} }

func (b *backlog) Write(data []byte) (int, error) {
	b.changed.L.Lock()
	defer b.changed.L.Unlock()
	b.changed.Broadcast()
	return b.data.Write(data)
}

func (b *backlog) end(err error) {
	b.changed.L.Lock()
	defer b.changed.L.Unlock()
	b.changed.Broadcast()
	b.err = err
}

func (b *backlog) Read(data []byte) (int, error) {
	b.changed.L.Lock()
	defer b.changed.L.Unlock()
	for b.data.Len() == 0 {
		if b.err != nil {
			return 0, b.err
		}
		b.changed.Wait()
	}
	return b.data.Read(data)
}

func (b *backlog) String() string {
	b.changed.L.Lock()
	defer b.changed.L.Unlock()
	return b.data.String()
}
