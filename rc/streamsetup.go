package rc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/purerdma/purerdma/internal/option"
	"github.com/purerdma/purerdma/uverbs"
)

// StreamConfig holds a [Conn]'s options. Nil and zero fields mean the defaults.
//
// A Conn pins ReadBuffer + WriteBuffer + one page: 164 KiB by default, so 49
// fit the usual limit of 8 MiB. With 16 KiB and 8 KiB, 292 do.
type StreamConfig struct {
	_ [0]func()
	// ReadBuffer is how far the peer can write ahead of Read, from 4 KiB to
	// 4 MiB. The default is 96 KiB.
	ReadBuffer int
	// WriteBuffer is how much can be on its way at once, from 4 KiB to 4 MiB.
	// The default is 64 KiB.
	WriteBuffer int
	// HelloTimeout bounds the wait for the peer's first message. The default
	// is 10 s.
	HelloTimeout time.Duration

	// These are as in [Config].
	MTU                              uverbs.MTU
	Wait                             uverbs.WaitMode
	AckTimeout, ProbeTimeout, Linger time.Duration
	TrafficClass                     uint8
}

const (
	streamSendDepth = 31
	streamRecvDepth = 127
	// The hello and the FIN need no credit, so each has a receive of its own.
	streamFrames = streamRecvDepth - 2
)

// PrepareStream is [Prepare] for an endpoint that is to carry a stream. Once it
// is connected, [StreamClient] or [StreamServer] starts the stream. It has a
// protection domain of its own on pd's device.
func PrepareStream(pd *uverbs.PD, port int, cfg *StreamConfig) (*Prepared, error) {
	c := new(Conn)
	if cfg != nil {
		c.cfg = *cfg
	}
	s := &c.cfg
	s.ReadBuffer = cmp.Or(s.ReadBuffer, 96<<10)
	s.WriteBuffer = cmp.Or(s.WriteBuffer, 64<<10)
	s.HelloTimeout = cmp.Or(s.HelloTimeout, 10*time.Second)
	if err := errors.Join(
		option.InRange("ReadBuffer", s.ReadBuffer, minRing, maxRing),
		option.InRange("WriteBuffer", s.WriteBuffer, minRing, maxRing),
		option.InRange("HelloTimeout", s.HelloTimeout, time.Nanosecond, 24*time.Hour),
	); err != nil {
		return nil, opError("prepare", err)
	}
	return prepare(pd, port, &Config{
		MaxMessage: helloRoom, SendDepth: streamSendDepth, RecvDepth: streamRecvDepth, PrivatePD: true,
		MTU: s.MTU, Wait: s.Wait, AckTimeout: s.AckTimeout, ProbeTimeout: s.ProbeTimeout, Linger: s.Linger,
		TrafficClass: s.TrafficClass,
	}, c)
}

// StreamClient starts the dialer's side of a stream on an endpoint that came
// from [PrepareStream]. It takes the endpoint over, and closes it if it fails.
func StreamClient(ctx context.Context, e *Endpoint) (*Conn, error) {
	return startStream(ctx, e, roleClient, roleServer)
}

// StreamServer is [StreamClient] for the listener's side.
func StreamServer(ctx context.Context, e *Endpoint) (*Conn, error) {
	return startStream(ctx, e, roleServer, roleClient)
}

func startStream(ctx context.Context, e *Endpoint, ours, theirs role) (*Conn, error) {
	err := fmt.Errorf("the endpoint is not fresh from PrepareStream: %w", os.ErrInvalid)
	if e == nil {
		return nil, opError("start a stream", err)
	}
	c := e.stream
	if c != nil && !c.started.Swap(true) {
		c.e = e
		c.readDeadline.Wake, c.writeDeadline.Wake = e.cq.Wake, e.cq.Wake
		err = c.greet(ctx, ours, theirs)
	}
	if err != nil {
		e.Abort(err)
		_ = e.Close() // it has nothing to add to err
		return nil, opError("start a stream", err)
	}
	return c, nil
}

func (c *Conn) greet(ctx context.Context, ours, theirs role) error {
	limited, cancel := context.WithTimeout(ctx, c.cfg.HelloTimeout)
	defer cancel()
	e := c.e
	mine := hello{ours, streamFrames, len(c.in.ring), c.in.mr.RKey(), c.in.mr.Addr()}
	err := e.whenSendable(limited, func() (bool, error) {
		r := uverbs.SendRequest{Op: uverbs.OpSend, Inline: mine.encode()}
		e.sq.enter(&r, Buffer{})
		return true, e.ring(r)
	})
	if err == nil {
		err = e.receive(limited, func(slot *recvSlot) (err error) {
			c.out.peer, err = decodeHello(slot.buf.Bytes()[:slot.message.Len], theirs)
			c.out.frames, c.greeted = c.out.peer.receives, err == nil
			e.recycle()
			return err
		})
	}
	switch {
	case err == nil || ctx.Err() != nil || errors.Is(err, ErrFraming) || errors.Is(err, net.ErrClosed):
		return err
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("%w: no hello within %v: %w", ErrFraming, c.cfg.HelloTimeout, os.ErrDeadlineExceeded)
	case err == io.EOF: // which must not pass for a stream's end
		err = ErrPeerClosed
	}
	return fmt.Errorf("no hello from the peer, which may not be a stream: %w", err)
}
