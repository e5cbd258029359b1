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

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/stream"
	"github.com/purerdma/purerdma/internal/verbs"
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

const streamSendDepth = 31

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
		queue.InRange("ReadBuffer", s.ReadBuffer, stream.MinRing, stream.MaxRing),
		queue.InRange("WriteBuffer", s.WriteBuffer, stream.MinRing, stream.MaxRing),
		queue.InRange("HelloTimeout", s.HelloTimeout, time.Nanosecond, 24*time.Hour),
	); err != nil {
		return nil, opError("prepare", err)
	}
	return prepare(pd, port, &Config{
		MaxMessage: stream.HelloRoom, SendDepth: streamSendDepth, RecvDepth: stream.Receives, PrivatePD: true,
		MTU: s.MTU, Wait: s.Wait, AckTimeout: s.AckTimeout, ProbeTimeout: s.ProbeTimeout, Linger: s.Linger,
		TrafficClass: s.TrafficClass,
	}, c)
}

// open registers the ring on the endpoint's PD. It needs no lock.
func (c *Conn) open(e *Endpoint) (err error) {
	c.e, c.flow.Ring = e, make([]byte, c.cfg.ReadBuffer)
	c.mr, err = e.pd.Register(c.flow.Ring, uverbs.AccessLocalWrite|uverbs.AccessRemoteWrite)
	return err
}

// StreamClient starts the dialer's side of a stream on an endpoint that came
// from [PrepareStream]. It takes the endpoint over, and closes it if the stream
// does not start. Any other endpoint, or one that was taken over before, is
// refused with [os.ErrInvalid] and left as it is.
func StreamClient(ctx context.Context, e *Endpoint) (*Conn, error) {
	return startStream(ctx, e, stream.Client, stream.Server)
}

// StreamServer is [StreamClient] for the listener's side.
func StreamServer(ctx context.Context, e *Endpoint) (*Conn, error) {
	return startStream(ctx, e, stream.Server, stream.Client)
}

func startStream(ctx context.Context, e *Endpoint, ours, theirs stream.Role) (*Conn, error) {
	if e == nil || e.stream == nil || e.stream.started.Swap(true) {
		return nil, opError("start a stream", fmt.Errorf("the endpoint is not fresh from PrepareStream: %w", os.ErrInvalid))
	}
	err := e.stream.greet(ctx, ours, theirs)
	if err == nil {
		return e.stream, nil
	}
	e.Abort(err)
	closed := make(chan struct{})
	go func() {
		_ = e.Close() // it has nothing to add to err
		close(closed)
	}()
	verbs.AwaitCleanUp(ctx, closed)
	return nil, opError("start a stream", err)
}

// greet says what a failure of exchangeHellos means. It needs no lock.
func (c *Conn) greet(ctx context.Context, ours, theirs stream.Role) error {
	limited, cancel := context.WithTimeout(ctx, c.cfg.HelloTimeout)
	defer cancel()
	err := ctx.Err()
	if err == nil {
		err = c.exchangeHellos(limited, ours, theirs)
	}
	switch {
	case err == nil || ctx.Err() != nil || errors.Is(err, ErrFraming) || errors.Is(err, net.ErrClosed):
		return err
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("%w: no hello within %v: %w", ErrFraming, c.cfg.HelloTimeout, os.ErrDeadlineExceeded)
	case err == io.EOF: // which must not pass for a stream's end
		err = ErrPeerClosed
	}
	return fmt.Errorf("the connection ended before the peer sent a stream's hello: %w", err)
}

// exchangeHellos takes the lock.
func (c *Conn) exchangeHellos(ctx context.Context, ours, theirs stream.Role) error {
	e := c.e
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	mine := stream.Hello{Role: ours, Frames: stream.Frames, Size: len(c.flow.Ring), Key: c.mr.RKey(), Addr: c.mr.Addr()}.Encode()
	if err := e.awaitRoom(ctx, 1, len(mine)); err != nil {
		return err
	}
	e.postUpkeep(provider.Send{Op: provider.OpSend, Inline: mine})
	if err := e.awaitMessage(ctx); err != nil {
		return err
	}
	hello, err := stream.DecodeHello(e.q.Receives.OldestBuffer()[:messageOf(e.q.Receives.Oldest()).Len], theirs)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrFraming, err)
	}
	c.flow.Start(hello)
	e.q.Receives.Recycle()
	e.postReceives()
	e.streaming = true
	return nil
}
