// Package vm runs a program in a throw-away QEMU guest that has soft-RoCE.
//
// The guest sees the host's files at their own paths and cannot change them: what it writes stays
// in its memory, and only the files that a Job names are copied back.
package vm

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/purerdma/purerdma/test/rxe/internal/image"
	"github.com/purerdma/purerdma/test/rxe/internal/remote"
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

// A task is a Job's program, with nothing left that depends on the process that made it.
type task struct {
	Command remote.Command
	Outputs []string // absolute, and without symbolic links
	Timeout time.Duration
}

// streams connect a task to the process that asked for it.
type streams struct {
	stdin          io.Reader
	stdout, stderr *os.File
	// forwardSignals returns when ctx ends, or earlier.
	forwardSignals func(ctx context.Context, send func(syscall.Signal))
}

// Run boots a guest for the program, and returns the program's exit status. It is an error if a
// kernel oopses or hangs, whatever the program makes of that.
func (j *Job) Run() (status int, err error) {
	t, err := j.task()
	if err != nil {
		return 0, err
	}
	g, err := j.start(j.Stderr)
	if err != nil {
		return 0, err
	}
	status, err = g.run(t, streams{j.Stdin, j.Stdout, j.Stderr, forwardSignal})
	return status, g.stop(j.Stderr, err)
}

func (j *Job) task() (task, error) {
	dir, err := os.Getwd()
	if err != nil {
		return task{}, err
	}
	t := task{
		Command: remote.Command{Args: j.Args, Env: environment(), Dir: dir, Combined: sameFile(j.Stdout, j.Stderr)},
		Timeout: j.Timeout,
	}
	for _, path := range j.Outputs {
		root, err := realPath(path)
		if err != nil {
			return task{}, err
		}
		t.Outputs = append(t.Outputs, root)
	}
	return t, nil
}

// forwardSignal passes on the first signal that this process gets. A second one takes its usual
// course, and the guest dies with this process.
func forwardSignal(ctx context.Context, send func(syscall.Signal)) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	defer signal.Stop(signals)
	select {
	case s := <-signals:
		send(s.(syscall.Signal))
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
