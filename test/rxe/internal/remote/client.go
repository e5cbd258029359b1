package remote

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"sync"
	"syscall"

	"github.com/purerdma/purerdma/test/rxe/internal/softroce"
)

// A Client talks to a Server until the stream ends. It is safe for concurrent use.
type Client struct {
	out    *sender[request]
	closed chan struct{}
	err    error // why, once closed

	mu        sync.Mutex
	lastID    int
	replies   map[int]chan event
	processes map[int]*Process
}

// NewClient starts reading from stream, and writes nothing until it is used.
func NewClient(stream io.ReadWriter) *Client {
	c := &Client{
		out:       newSender[request](stream),
		closed:    make(chan struct{}),
		replies:   map[int]chan event{},
		processes: map[int]*Process{},
	}
	go c.read(gob.NewDecoder(stream))
	return c
}

func (c *Client) read(decoder *gob.Decoder) {
	for {
		var e event
		if err := decoder.Decode(&e); err != nil {
			c.err = fmt.Errorf("the guest went away: %w", err)
			close(c.closed)
			return
		}
		c.mu.Lock()
		reply, process := c.replies[e.ID], c.processes[e.ID]
		if e.Kind == eventExit {
			delete(c.processes, e.ID)
		}
		c.mu.Unlock()
		switch {
		case e.Kind == eventReply:
			if reply != nil {
				reply <- e
			}
		case process != nil:
			process.handle(e)
		}
	}
}

// call sends r and waits for its reply. A process is registered first, as its output may overtake
// the reply.
func (c *Client) call(ctx context.Context, r request, process *Process) (event, error) {
	reply := make(chan event, 1)
	c.mu.Lock()
	c.lastID++
	r.ID = c.lastID
	c.replies[r.ID] = reply
	if process != nil {
		process.id, c.processes[r.ID] = r.ID, process
	}
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.replies, r.ID)
	}()

	// A hung guest blocks the write too. A failed write shows as the end of the stream.
	go func() { _ = c.out.send(r) }()
	select {
	case e := <-reply:
		if e.Err != "" {
			return e, errors.New(e.Err)
		}
		return e, nil
	case <-c.closed:
		return event{}, c.err
	case <-ctx.Done():
		return event{}, fmt.Errorf("the guest does not answer: %w", context.Cause(ctx))
	}
}

// Ping returns once the server has answered.
func (c *Client) Ping(ctx context.Context) error {
	_, err := c.call(ctx, request{Op: opPing}, nil)
	return err
}

// SetWire sets the server's end of the wire and describes the device there.
func (c *Client) SetWire(ctx context.Context, end softroce.WireEnd) (softroce.Device, error) {
	e, err := c.call(ctx, request{Op: opWire, Wire: end}, nil)
	return e.Device, err
}

// Collect returns the files that the guest has written at or under paths.
func (c *Client) Collect(ctx context.Context, paths []string) ([]File, error) {
	e, err := c.call(ctx, request{Op: opCollect, Paths: paths}, nil)
	return e.Files, err
}

// DropFileCaches makes the guest forget what it has read of the host's files.
func (c *Client) DropFileCaches(ctx context.Context) error {
	_, err := c.call(ctx, request{Op: opDropFileCaches}, nil)
	return err
}

// End leaves the server ready for another Client on the same stream. All processes must have ended.
// A Client that was never used writes nothing.
func (c *Client) End(ctx context.Context) error {
	c.mu.Lock()
	used := c.lastID > 0
	c.mu.Unlock()
	if !used {
		return nil
	}
	_, err := c.call(ctx, request{Op: opEnd}, nil)
	return err
}

// Start runs a command. A write to stdout or stderr that blocks holds up the whole client.
func (c *Client) Start(ctx context.Context, command Command, stdout, stderr io.Writer) (*Process, error) {
	p := &Process{client: c, stdout: stdout, stderr: stderr, exited: make(chan struct{})}
	if _, err := c.call(ctx, request{Op: opStart, Command: command}, p); err != nil {
		return nil, err
	}
	return p, nil
}

// A Process is a running command. Write and Close act on its standard input.
type Process struct {
	client         *Client
	id             int
	stdout, stderr io.Writer
	exited         chan struct{}
	status         syscall.WaitStatus
}

func (p *Process) handle(e event) {
	switch e.Kind {
	case eventStdout:
		_, _ = p.stdout.Write(e.Data)
	case eventStderr:
		_, _ = p.stderr.Write(e.Data)
	default:
		p.status = e.Status
		close(p.exited)
	}
}

// Write returns once the process's pipe has taken data.
func (p *Process) Write(data []byte) (int, error) {
	if _, err := p.client.call(context.Background(), request{Op: opWrite, Process: p.id, Data: data}, nil); err != nil {
		return 0, err
	}
	return len(data), nil
}

// Close ends the process's input.
func (p *Process) Close() error {
	_, err := p.client.call(context.Background(), request{Op: opCloseStdin, Process: p.id}, nil)
	return err
}

// Signal signals the process's group, unless the process has ended. After SIGSTOP it returns once
// the process has stopped.
func (p *Process) Signal(ctx context.Context, signal syscall.Signal) error {
	_, err := p.client.call(ctx, request{Op: opSignal, Process: p.id, Signal: signal}, nil)
	return err
}

// Wait returns the exit status once all output is delivered. As in a shell, death by a signal is
// 128 plus its number.
func (p *Process) Wait(ctx context.Context) (int, error) {
	var err error
	select {
	case <-p.exited:
	case <-p.client.closed:
		err = p.client.err
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	select {
	case <-p.exited:
	default:
		return 0, err
	}
	if p.status.Signaled() {
		return 128 + int(p.status.Signal()), nil
	}
	return p.status.ExitStatus(), nil
}
