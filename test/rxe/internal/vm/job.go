// Package vm runs a program in a throw-away QEMU guest that has soft-RoCE.
//
// The guest sees the host's files at their own paths and cannot change them: what it writes stays
// in its memory, and only the files that a Job names are copied back.
package vm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/purerdma/purerdma/test/rxe/internal/image"
	"github.com/purerdma/purerdma/test/rxe/internal/remote"
)

const (
	// BootTime is how long a guest may take to come up, on a machine that may be booting many.
	BootTime = 3 * time.Minute
	// silence is how long a running guest may take to answer.
	silence = time.Minute
)

// A Job is a program to run in a guest, in this process's directory and environment.
type Job struct {
	Image image.Image
	// Agent is a program for the guest's architecture that links this package.
	Agent    string
	Args     []string
	Outputs  []string // files and directories whose changes are copied back
	TwoHosts bool
	// Timeout, unless zero, is how long the program may run before the guest counts as hung.
	Timeout time.Duration

	Stdin          io.Reader // nil for none
	Stdout, Stderr *os.File
}

// Run returns the program's exit status. It is an error if a kernel oopses or hangs, whatever the
// program makes of that.
func (j *Job) Run() (status int, err error) {
	control, err := newSocketPair()
	if err != nil {
		return 0, err
	}
	defer control.close()

	var machines []*machine
	defer func() {
		failed := err != nil
		for _, m := range machines {
			err = errors.Join(m.console.report(j.Stderr, failed), err)
		}
	}()

	ports := map[string]*os.File{controlPort: control.far}
	var wire *os.File
	if j.TwoHosts {
		p, peerErr := j.awaitPeer()
		if peerErr != nil {
			return 0, peerErr
		}
		ports[peerPort], wire = p.control.near, p.wire.near
		defer func() {
			m, peerErr := p.stop()
			if err = errors.Join(err, peerErr); m != nil {
				machines = append(machines, m)
			}
		}()
	}
	m, err := j.boot(mainSide, ports, wire)
	if err != nil {
		return 0, err
	}
	machines = append(machines, m)
	defer m.stop()
	_ = control.far.Close()
	return j.supervise(remote.NewClient(control.near))
}

func (j *Job) supervise(guest *remote.Client) (int, error) {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	if err := ping(ctx, guest, BootTime); err != nil {
		return 0, fmt.Errorf("booting kernel %s: %w", j.Image.Source, err)
	}
	stdout, stderr := &output{file: j.Stdout}, &output{file: j.Stderr}
	go func() { cancel(watch(ctx, guest, stdout, stderr)) }()
	if j.Timeout > 0 {
		timer := time.AfterFunc(j.Timeout, func() { cancel(fmt.Errorf("the guest hangs: its program has not ended after %v", j.Timeout)) })
		defer timer.Stop()
	}

	dir, err := os.Getwd()
	if err != nil {
		return 0, err
	}
	command := remote.Command{Args: j.Args, Env: environment(), Dir: dir, Combined: sameFile(j.Stdout, j.Stderr)}
	process, err := guest.Start(ctx, command, stdout, stderr)
	if err != nil {
		return 0, err
	}
	go func() {
		if j.Stdin != nil {
			_, _ = io.Copy(process, j.Stdin)
		}
		_ = process.Close()
	}()
	go forwardSignals(ctx, process)
	status, err := process.Wait(ctx)
	if err != nil {
		return 0, err
	}
	return status, j.copyBack(ctx, guest)
}

func ping(ctx context.Context, guest *remote.Client, limit time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("silent for %v", limit))
	defer cancel()
	return guest.Ping(ctx)
}

func forwardSignals(ctx context.Context, process *remote.Process) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	defer signal.Stop(signals)
	// A second signal takes its usual course, and the guest dies with this process.
	select {
	case s := <-signals:
		_ = process.Signal(ctx, s.(syscall.Signal))
	case <-ctx.Done():
	}
}

// environment is the host's, with root's tools on the path.
func environment() []string {
	return append(os.Environ(), "PATH="+toolsDir+":"+os.Getenv("PATH")+":/usr/sbin:/usr/bin:/sbin:/bin")
}

func sameFile(a, b *os.File) bool {
	infoA, errA := a.Stat()
	infoB, errB := b.Stat()
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

func (j *Job) copyBack(ctx context.Context, guest *remote.Client) error {
	var roots []string
	for _, path := range j.Outputs {
		root, err := realPath(path)
		if err != nil {
			return err
		}
		roots = append(roots, root)
	}
	files, err := guest.Collect(ctx, roots)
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

// realPath resolves the links in as much of path as exists.
func realPath(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	resolved, err := filepath.EvalSymlinks(path)
	if !errors.Is(err, os.ErrNotExist) {
		return resolved, err
	}
	parent, err := realPath(filepath.Dir(path))
	return filepath.Join(parent, filepath.Base(path)), err
}
