package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
)

// After an interrupt, the peer has this long to finish what is in flight.
const interruptGrace = 2 * time.Second

var errInterrupted = errors.New("interrupted")

// client is one run against one server.
type client struct {
	plan     plan
	duration time.Duration // of the run, or zero
	adapter  manager.Adapter
	address  string
	pattern  *pattern
	// The two ends are printed to ends before the clock starts, and the progress to terminal.
	ends, terminal io.Writer

	meter
	local, remote endInfo
	lost, late    int
	handshakes    *histogram
	portErrors    portErrors
}

func newClient(o *options) *client {
	return &client{plan: o.plan, duration: o.duration, pattern: newPattern(o.plan.size), ends: io.Discard}
}

func runClient(ctx context.Context, o *options, stdout, stderr io.Writer) error {
	c := newClient(o)
	c.terminal = stderr
	if !o.json {
		c.ends = stdout
	}
	run := c.runRemote
	if o.self {
		run = c.runSelf
	}
	err := run(ctx, o)
	r := c.result(o.manager, err)
	if errors.Is(err, errInterrupted) && r.Iters > 0 {
		err = nil // though what was in flight is not verified
	}
	if o.json {
		return errors.Join(err, writeJSON(stdout, r))
	}
	text := c.text(r)
	if r.Lost > 0 || len(r.PortErrors) > 0 {
		text += fmt.Sprintf("port errors: %v\n", r.PortErrors)
	}
	_, writeErr := io.WriteString(stdout, text)
	return errors.Join(err, writeErr)
}

func (c *client) runRemote(ctx context.Context, o *options) error {
	a, err := open(ctx, o)
	if err != nil {
		return err
	}
	return errors.Join(c.run(ctx, a, o.address()), a.Close())
}

// run runs the plan against the server at address. The end of ctx is an interrupt.
func (c *client) run(ctx context.Context, a manager.Adapter, address string) (err error) {
	c.adapter, c.address = a, address
	before := readPortErrors(a)
	defer func() { c.portErrors = readPortErrors(a).since(before) }()
	switch {
	case c.plan.mode == modeUD:
		err = c.pingDatagrams(ctx)
	case c.plan.mode == modeStream:
		err = c.useStream(ctx)
	case c.plan.mode == modeConnections:
		err = c.makeConnections(ctx)
	case c.plan.isEcho():
		err = c.pingMessages(ctx)
	default:
		err = c.runPipeline(ctx)
	}
	if err == nil && c.done.Load() == 0 {
		return errInterrupted
	}
	return err
}

// handshake runs dial within the timeout.
func (c *client) handshake(ctx context.Context, dial func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, c.plan.timeout)
	defer cancel()
	err := dial(limited)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return errInterrupted
	case limited.Err() != nil:
		return fmt.Errorf("timed out after %v (see --timeout): %w", c.plan.timeout, err)
	}
	return c.explainRejection(err)
}

// explainRejection quotes the server's reason, if err has one.
func (c *client) explainRejection(err error) error {
	if reject, ok := errors.AsType[*scm.RejectError](err); ok {
		if reason := printable(reject.PrivateData); reason != "" {
			return fmt.Errorf("%s rejected the request: %s", c.address, reason)
		}
	}
	return err
}

// printable escapes what is not printable ASCII in a peer's text, and drops its padding.
func printable(text []byte) string {
	quoted := strconv.QuoteToASCII(string(bytes.TrimRight(text, "\x00")))
	return quoted[1 : len(quoted)-1]
}

// withEndpoint dials, calls use, and closes the endpoint.
func (c *client) withEndpoint(ctx context.Context, cfg rc.Config, use func(*rc.Endpoint, acceptData) error) error {
	var ep *rc.Endpoint
	if err := c.handshake(ctx, func(ctx context.Context) (err error) {
		ep, err = c.adapter.Dial(ctx, c.address, c.plan.encode(), c.plan.endpointConfig(cfg))
		return err
	}); err != nil {
		return err
	}
	w, err := c.readAcceptData(ep)
	if err == nil {
		err = use(ep, w)
	}
	return closeAfter(ep, err)
}

// readAcceptData decodes the private data of the server's reply, and records the two ends.
func (c *client) readAcceptData(ep *rc.Endpoint) (acceptData, error) {
	w, err := decodeAcceptData(ep.PrivateData())
	if err != nil && !c.plan.isEcho() {
		return w, fmt.Errorf("%w, so it cannot serve %v", err, c.plan)
	}
	info := ep.Info()
	source, err := c.adapter.Device().GID(c.adapter.Port(), info.Path.GIDIndex)
	if err != nil {
		return w, err
	}
	c.recordEnds(endInfo{Address: ep.LocalAddr().String(), GID: source.GID.String(), QPN: info.QPN, MTU: int(info.MTU)},
		endInfo{Address: ep.RemoteAddr().String(), GID: info.Path.GID.String(), LID: info.Path.LID, QPN: info.RemoteQPN})
	return w, nil
}

func (c *client) recordEnds(local, remote endInfo) {
	local.Device = c.adapter.Device().Name()
	c.local, c.remote = local, remote
	_, _ = fmt.Fprintf(c.ends, "local:   %v\nremote:  %v\n", local, remote)
}

// measure starts the clock and runs loop, which must end soon after stopping is
// set. Its context ends only if the peer is silent, so that an interrupted run
// still completes its requests and disconnects.
func (c *client) measure(interrupt context.Context, loop func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(interrupt))
	defer cancel(nil)
	defer context.AfterFunc(interrupt, func() {
		c.stopping.Store(true)
		time.AfterFunc(interruptGrace, func() { cancel(errInterrupted) })
	})()
	c.start = time.Now()
	defer c.showProgress(c.terminal, c.plan.iters, c.duration)()
	err := withStallTimeout(ctx, c.plan.timeout, &c.done, loop)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("the server closed the connection after %d iterations", c.done.Load())
	}
	return err
}

// shouldRun tells whether iteration i is to be run.
func (c *client) shouldRun(i int) bool {
	return i < c.plan.iters && !c.stopping.Load() && (c.duration == 0 || c.elapsed < c.duration)
}

// repeat times each call of iteration.
func (c *client) repeat(ctx context.Context, iteration func(ctx context.Context, i int) error) error {
	for i := 0; c.shouldRun(i); i++ {
		if err := iteration(ctx, i); err != nil {
			return err
		}
		c.recordOne()
	}
	return nil
}
