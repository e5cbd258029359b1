package main

import (
	"context"

	"github.com/purerdma/purerdma/rc"
)

// A foreign client may send this much, or the server's --size if that is more.
const plainEchoSize = 64 << 10

// echoConfig configures either end of a ping-pong of messages.
func echoConfig(size int) rc.Config { return rc.Config{UserReceives: size > copyLimit} }

// pingMessages times messages that the server sends back.
func (c *client) pingMessages(ctx context.Context) error {
	return c.withEndpoint(ctx, echoConfig(c.plan.size), func(ep *rc.Endpoint, _ acceptData) error {
		if c.plan.size > copyLimit {
			return c.pingInPlace(ctx, ep)
		}
		reply := make([]byte, copyLimit)
		roundTrip := func(ctx context.Context, i int) error { return c.roundTrip(ctx, ep, i, reply) }
		return c.measure(ctx, func(ctx context.Context) error { return c.repeat(ctx, roundTrip) })
	})
}

func (c *client) roundTrip(ctx context.Context, ep *rc.Endpoint, i int, reply []byte) error {
	if err := ep.Send(ctx, c.pattern.at(i)); err != nil {
		return err
	}
	n, err := ep.Recv(ctx, reply)
	if err != nil {
		return err
	}
	return c.pattern.check(i, reply[:n])
}

func (c *client) pingInPlace(ctx context.Context, ep *rc.Endpoint) error {
	payload, err := c.pattern.payloads(ep)
	if err != nil {
		return err
	}
	replies, err := newSlots(ep.Register, 1, c.plan.size)
	if err != nil {
		return err
	}
	return c.measure(ctx, func(ctx context.Context) error {
		return c.repeat(ctx, func(ctx context.Context, i int) error {
			if err := ep.PostRecv(replies.at(i)); err != nil {
				return err
			}
			// The pattern never changes, so nothing has to wait for the send.
			if _, err := ep.Post(ctx, rc.SendOp(payload(i))); err != nil {
				return err
			}
			reply, m, err := ep.NextRecv(ctx)
			if err != nil {
				return err
			}
			return c.pattern.check(i, reply.Bytes()[:m.Len])
		})
	})
}

func (s *session) echoMessages(ctx context.Context) error {
	if s.plan.size > copyLimit {
		return s.echoInPlace(ctx)
	}
	return s.withEndpoint(ctx, echoConfig(s.plan.size), acceptData{}, func(ep *rc.Endpoint) error {
		return s.watch(ctx, func(ctx context.Context) error { return s.echoCopies(ctx, ep) })
	})
}

// echoForeign serves a foreign client, with no timeout.
func (s *session) echoForeign(ctx context.Context) error {
	cfg := rc.Config{MaxMessage: s.plan.size, RecvDepth: 7}
	ep, err := s.request.Accept(ctx, nil, s.plan.endpointConfig(cfg))
	if err != nil {
		return err
	}
	return closeAfter(ep, s.echoCopies(ctx, ep))
}

func (s *session) echoCopies(ctx context.Context, ep *rc.Endpoint) error {
	buf := make([]byte, ep.Info().MaxMessage)
	for {
		if err := s.echoOnce(ctx, ep, buf); err != nil {
			return unlessClosed(err)
		}
	}
}

func (s *session) echoOnce(ctx context.Context, ep *rc.Endpoint, buf []byte) error {
	n, err := ep.Recv(ctx, buf)
	if err != nil {
		return err
	}
	err = ep.Send(ctx, buf[:n])
	s.done.Add(1)
	return err
}

// echoInPlace has two buffers, so that one is posted while the other goes back.
func (s *session) echoInPlace(ctx context.Context) error {
	buffers, err := newSlots(s.register, 2, s.plan.size)
	if err != nil {
		return err
	}
	defer buffers.region.Close()
	return s.withEndpoint(ctx, echoConfig(s.plan.size), acceptData{}, func(ep *rc.Endpoint) error {
		if err := buffers.postAll(ep); err != nil {
			return err
		}
		return s.watch(ctx, func(ctx context.Context) error {
			for {
				buf, m, err := ep.NextRecv(ctx)
				if err != nil {
					return unlessClosed(err)
				}
				s.done.Add(1)
				message, _ := buf.Slice(0, m.Len) // it arrived in buf
				err = ep.SendFrom(ctx, message)
				if err == nil {
					err = ep.PostRecv(buf)
				}
				if err != nil {
					return unlessClosed(err)
				}
			}
		})
	})
}
