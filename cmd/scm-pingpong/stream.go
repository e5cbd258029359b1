package main

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/purerdma/purerdma/rc"
)

func (p plan) prepareStream(a *adapter) (*rc.Prepared, error) {
	return rc.PrepareStream(a.PD(), a.Port(), &rc.StreamConfig{MTU: p.mtu, Wait: p.wait})
}

// within makes the calls of work on conn end with ctx.
func within(ctx context.Context, conn *rc.Conn, work func() error) error {
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()
	err := work()
	if errors.Is(err, os.ErrDeadlineExceeded) && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// useStream dials in steps, since DialStream sends no private data.
func (c *client) useStream(ctx context.Context) error {
	prepared, err := c.plan.prepareStream(c.adapter)
	if err != nil {
		return err
	}
	var conn *rc.Conn
	if err := c.handshake(ctx, func(ctx context.Context) error {
		ep, err := c.adapter.DialPrepared(ctx, prepared, c.address, c.plan.encode())
		if err != nil {
			return err
		}
		if _, err := c.greet(ep); err != nil {
			return closeAfter(ep, err)
		}
		conn, err = rc.StreamClient(ctx, ep)
		return err
	}); err != nil {
		return err
	}
	defer conn.Close()
	loop := c.pingStream
	if c.plan.bandwidth {
		loop = c.floodStream
	}
	return c.measure(ctx, func(ctx context.Context) error {
		return within(ctx, conn, func() error { return loop(conn) })
	})
}

func (c *client) pingStream(conn *rc.Conn) error {
	reply := make([]byte, c.plan.size)
	for i := 0; c.goesOn(i); i++ {
		if _, err := conn.Write(c.pattern.at(i)); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, reply); err != nil {
			return err
		}
		if err := c.pattern.check(i, reply); err != nil {
			return err
		}
		c.lap()
	}
	return nil
}

// floodStream stops the clock at the verdict, since a write returns before its
// bytes have arrived.
func (c *client) floodStream(conn *rc.Conn) (err error) {
	sent := 0
	for ; err == nil && c.goesOn(sent); sent++ {
		if _, err = conn.Write(c.pattern.at(sent)); err == nil {
			c.lap()
		}
	}
	if err == nil {
		err = conn.CloseWrite()
	}
	verdict, readErr := io.ReadAll(io.LimitReader(conn, maxVerdict))
	c.skip()
	good, fault := parseVerdict(verdict)
	switch {
	case len(verdict) > countSize:
		return fault
	case err != nil:
		return err
	case readErr != nil:
		return readErr
	case fault != nil:
		return fault
	}
	return checkCount(good, sent)
}

func (s *session) serveStream(ctx context.Context) error {
	prepared, err := s.plan.prepareStream(s.adapter)
	if err != nil {
		return s.refuse("it cannot make a stream", err)
	}
	ep, err := s.request.AcceptPrepared(ctx, prepared, welcome{}.encode())
	if err != nil {
		return err
	}
	conn, err := rc.StreamServer(ctx, ep)
	if err != nil {
		return err
	}
	defer conn.Close()
	loop := s.echoStream
	if s.plan.bandwidth {
		loop = s.sinkStream
	}
	return s.watch(ctx, func(ctx context.Context) error {
		return within(ctx, conn, func() error { return loop(conn, make([]byte, s.plan.size)) })
	})
}

// echoStream reads each payload whole, since the client reads only when it has
// written all of it.
func (s *session) echoStream(conn *rc.Conn, buf []byte) error {
	for {
		if _, err := io.ReadFull(conn, buf); err != nil {
			return unlessClosed(err)
		}
		if _, err := conn.Write(buf); err != nil {
			return err
		}
		s.done.Add(1)
	}
}

func (s *session) sinkStream(conn *rc.Conn, buf []byte) error {
	expected := newPattern(len(buf))
	for good := 0; ; good++ {
		s.done.Store(int64(good))
		_, err := io.ReadFull(conn, buf)
		if err == nil {
			err = expected.check(good, buf)
		}
		if err != nil {
			fault := unlessClosed(err)
			if _, err := conn.Write(appendVerdict(nil, good, fault)); fault == nil {
				return err
			}
			return fault
		}
	}
}
