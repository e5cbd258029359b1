package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"
)

// process is killed when the context of its start ends.
type process struct {
	name           string
	stdin          io.Closer
	stdout, stderr transcript
	ended          chan struct{}
	err            error
}

// transcript can be read while it is written.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

func start(ctx context.Context, args, env []string) (_ *process, err error) {
	p := &process{name: strings.Join(args, " "), ended: make(chan struct{})}
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), &p.stdout, &p.stderr
	if p.stdin, err = cmd.StdinPipe(); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	go func() {
		p.err = cmd.Wait()
		close(p.ended)
	}()
	return p, nil
}

func (p *process) said() string { return strings.TrimSpace(p.stdout.String() + p.stderr.String()) }

func (p *process) await(ctx context.Context, ready func() (bool, error)) error {
	for {
		if ok, err := ready(); ok || err != nil {
			return err
		}
		select {
		case <-p.ended:
			return errors.Join(errors.New("the server never listened"), p.wait(ctx))
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// wait closes standard input, which ends a server role.
func (p *process) wait(ctx context.Context) error {
	_ = p.stdin.Close() // closed already if the process has ended
	if <-p.ended; p.err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w: %s", p.name, errors.Join(context.Cause(ctx), p.err), p.said())
}
