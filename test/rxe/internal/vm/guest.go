package vm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/purerdma/purerdma/test/rxe/internal/remote"
)

const (
	// BootTime is how long a guest may take to come up, on a machine that may be booting many.
	BootTime = 3 * time.Minute
	// silence is how long a running guest may take to answer.
	silence = time.Minute
	// bootAttempts bounds how often a guest is booted when QEMU kills its kernel.
	bootAttempts = 4
)

// A guest is a machine whose agent has answered, and the second machine that it may ask for.
type guest struct {
	machine *machine
	control socketPair
	agent   *remote.Client
	peer    *peer // nil without Job.TwoHosts
}

// start boots a guest, and writes to log what a boot that failed has printed.
func (j *Job) start(log io.Writer) (*guest, error) {
	for attempt := 1; ; attempt++ {
		g, err := j.launch(log)
		if err != nil {
			return nil, err
		}
		err = ping(context.Background(), g.agent, BootTime)
		if err == nil {
			return g, nil
		}
		g.machine.stop()
		if attempt == bootAttempts || !g.machine.console.killedWhileBooting() {
			return nil, g.stop(log, fmt.Errorf("booting kernel %s: %w", j.Image.Source, err))
		}
		_ = g.stop(io.Discard, nil) // its only fault is the one just seen
		noteReboot(log, mainSide)
	}
}

func noteReboot(log io.Writer, s side) {
	_, _ = fmt.Fprintf(log, "rxe: QEMU killed the %s's kernel while it booted (int3), so it boots again\n", s)
}

func (j *Job) launch(log io.Writer) (*guest, error) {
	control, err := newSocketPair()
	if err != nil {
		return nil, err
	}
	defer control.far.Close()
	g := &guest{control: control}
	ports := map[string]*os.File{controlPort: control.far}
	var wire *os.File
	if j.TwoHosts {
		g.peer, err = j.awaitPeer(log)
		if err != nil {
			return nil, g.stop(log, err)
		}
		ports[peerPort], wire = g.peer.control.near, g.peer.wire.near
	}
	g.machine, err = j.boot(mainSide, ports, wire)
	if err != nil {
		return nil, g.stop(log, err)
	}
	g.agent = remote.NewClient(control.near)
	return g, nil
}

// stop ends the machines. It returns cause, joined with what [guest.report] finds.
func (g *guest) stop(log io.Writer, cause error) error {
	if g.machine != nil {
		g.machine.stop()
	}
	if g.peer != nil {
		cause = errors.Join(cause, g.peer.stop())
	}
	g.control.close()
	return errors.Join(g.report(log, cause != nil), cause)
}

// report returns the faults that the kernels have printed since the last report, as
// [console.report] does.
func (g *guest) report(log io.Writer, failed bool) (err error) {
	if g.peer != nil {
		if m := g.peer.machine.Load(); m != nil {
			err = m.console.report(log, failed)
		}
	}
	if g.machine != nil {
		err = errors.Join(g.machine.console.report(log, failed), err)
	}
	return err
}

func (g *guest) run(t task, s streams) (int, error) {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	stdout, stderr := &output{file: s.stdout}, &output{file: s.stderr}
	go func() { cancel(watch(ctx, g.agent, stdout, stderr)) }()
	if t.Timeout > 0 {
		timer := time.AfterFunc(t.Timeout, func() { cancel(fmt.Errorf("the guest hangs: its program has not ended after %v", t.Timeout)) })
		defer timer.Stop()
	}

	process, err := g.agent.Start(ctx, t.Command, stdout, stderr)
	if err != nil {
		return 0, err
	}
	go func() {
		if s.stdin != nil {
			_, _ = io.Copy(process, s.stdin)
		}
		_ = process.Close()
	}()
	go s.forwardSignals(ctx, func(signal syscall.Signal) { _ = process.Signal(ctx, signal) })
	status, err := process.Wait(ctx)
	if err != nil {
		return 0, err
	}
	return status, g.copyBack(ctx, t.Outputs)
}

func ping(ctx context.Context, agent *remote.Client, limit time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("silent for %v", limit))
	defer cancel()
	return agent.Ping(ctx)
}

func (g *guest) copyBack(ctx context.Context, roots []string) error {
	files, err := g.agent.Collect(ctx, roots)
	if err != nil {
		return fmt.Errorf("fetching the guest's files: %w", err)
	}
	for _, file := range files {
		path := filepath.Clean(file.Path)
		if !slices.ContainsFunc(roots, func(root string) bool { return strings.HasPrefix(path+"/", strings.TrimSuffix(root, "/")+"/") }) {
			return fmt.Errorf("the guest sent %s, which was not asked for", path)
		}
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, file.Data, 0o666)); err != nil {
			return err
		}
	}
	return nil
}
