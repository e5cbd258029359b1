package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
)

func (p plan) prepareStream(a manager.Adapter) (*rc.Prepared, error) {
	return rc.PrepareStream(a.PD(), a.Port(), &rc.StreamConfig{MTU: p.mtu, Wait: p.wait})
}

// withContext makes the calls of work on conn end with ctx.
func withContext(ctx context.Context, conn *rc.Conn, work func() error) error {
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
		if _, err := c.readAcceptData(ep); err != nil {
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
		loop = c.writeStream
	}
	return c.measure(ctx, func(ctx context.Context) error {
		return withContext(ctx, conn, func() error { return loop(ctx, conn) })
	})
}

func (c *client) pingStream(ctx context.Context, conn *rc.Conn) error {
	reply := make([]byte, c.plan.size)
	return c.repeat(ctx, func(_ context.Context, i int) error {
		if _, err := conn.Write(c.pattern.at(i)); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, reply); err != nil {
			return err
		}
		return c.pattern.check(i, reply)
	})
}

// writeStream stops the clock at the server's status, since a write returns before its
// bytes have arrived.
func (c *client) writeStream(ctx context.Context, conn *rc.Conn) error {
	err := c.repeat(ctx, func(_ context.Context, i int) error {
		_, err := conn.Write(c.pattern.at(i))
		return err
	})
	if err == nil {
		err = conn.CloseWrite()
	}
	status, readErr := io.ReadAll(io.LimitReader(conn, maxStatusSize))
	c.readClock()
	good, fault := parseStatus(status)
	if len(status) > countSize { // the server's fault explains the other errors
		return fault
	}
	return cmp.Or(err, readErr, fault, checkCount(good, int(c.done.Load())))
}

func (s *session) serveStream(ctx context.Context) error {
	prepared, err := s.plan.prepareStream(s.adapter)
	if err != nil {
		return s.refuse("it cannot make a stream", err)
	}
	ep, err := s.request.AcceptPrepared(ctx, prepared, acceptData{}.encode())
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
		loop = s.verifyStream
	}
	return s.watch(ctx, func(ctx context.Context) error {
		return withContext(ctx, conn, func() error { return loop(conn, make([]byte, s.plan.size)) })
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

func (s *session) verifyStream(conn *rc.Conn, buf []byte) error {
	expected := newPattern(len(buf))
	for good := 0; ; good++ {
		s.done.Store(int64(good))
		_, err := io.ReadFull(conn, buf)
		if err == nil {
			err = expected.check(good, buf)
		}
		if err != nil {
			fault := unlessClosed(err)
			_, err := conn.Write(appendStatus(nil, good, fault))
			return cmp.Or(fault, err)
		}
	}
}
