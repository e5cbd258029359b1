package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/record"
)

// Dialer holds the options of a dial. Its zero value works, and it is safe for
// concurrent use.
type Dialer struct {
	_ [0]func()
	// Timeout, if not zero, bounds a whole dial.
	Timeout time.Duration
	// KeepAlive is how soon an idle connection over RDMA fails once its peer has
	// crashed or cannot be reached. The default is 30 s, and a negative value is for
	// ever. A TCP connection takes it as [net.Dialer.KeepAlive].
	KeepAlive time.Duration
	// FallbackAfter is how long a dial tries RDMA before it takes TCP. A slow dial gets
	// more time while the listener's answers come, or other dials of its burst connect.
	// The default is 280 ms, and a negative value means TCP alone. A dial with a
	// deadline leaves half of its time to TCP.
	FallbackAfter time.Duration
	// RequireRDMA makes a dial fail, with the reason, where it would take TCP. It
	// waits 20 s for an answer, whatever earlier dials have found. The error of a host
	// that has no usable device wraps uverbs.ErrUnavailable.
	RequireRDMA bool

	// ReadBuffer and WriteBuffer are the memory that a connection over RDMA pins,
	// each from 4 KiB to 4 MiB. The defaults are 96 KiB and 64 KiB.
	ReadBuffer, WriteBuffer int
	// TrafficClass is the IP traffic class of its packets: DSCP and ECN.
	TrafficClass uint8
	// Logger hears of failed RDMA connections and of fall-backs at Info level. The
	// default is no logging. Dialers and listeners share an open device if they have
	// the same Logger and KeepAlive.
	Logger *slog.Logger
}

// defaultFallbackAfter leaves room for the rest of a dial within 300 ms.
const defaultFallbackAfter = 280 * time.Millisecond

// Dial is [Dialer.DialContext] with the defaults.
func Dial(network, address string) (net.Conn, error) { return new(Dialer).Dial(network, address) }

// Dial is [Dialer.DialContext] with no context.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is [net.Dialer.DialContext] that connects by RDMA if the listener is
// of this package and both ends can. Otherwise the result is package net's own, as
// it is for any network other than "tcp", "tcp4" and "tcp6".
//
// A connection over RDMA has *net.TCPAddr addresses, and the methods of *rc.Conn.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if d.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, d.Timeout)
		defer cancel()
	}
	cfg, err := streamConfig(d.ReadBuffer, d.WriteBuffer, d.TrafficClass)
	var c net.Conn
	a := &attempt{to: peerKey{network, address}, cfg: cfg, options: options{d.Logger, d.KeepAlive}}
	switch {
	case err != nil:
		return nil, a.to.dialError(err)
	case d.RequireRDMA:
		c, err = a.require(ctx)
	case !isTCP(network):
		return a.dialPlain(ctx)
	case d.FallbackAfter < 0:
		c, err = a.dialPlain(ctx)
	default:
		c, err = a.prefer(ctx, cmp.Or(d.FallbackAfter, defaultFallbackAfter))
	}
	if err == nil {
		count(func(s *Stats) { s.transportOf(c).Dialed++ })
	}
	return c, err
}

func (k peerKey) dialError(err error) error {
	return &net.OpError{Op: "dial", Net: k.network, Err: cm.WithTimeout(fmt.Errorf("rdmanet: %s: %w", k.address, err))}
}

func (a *attempt) dialPlain(ctx context.Context) (net.Conn, error) {
	return (&net.Dialer{KeepAlive: a.keepAlive}).DialContext(ctx, a.to.network, a.to.address)
}

func (a *attempt) require(ctx context.Context) (net.Conn, error) {
	if !isTCP(a.to.network) {
		return nil, a.to.dialError(fmt.Errorf("RDMA is required, and stands in only for TCP: %w", errors.ErrUnsupported))
	}
	c, err := a.run(ctx, record.HandshakeTimeout, false)
	if err != nil {
		return nil, a.to.dialError(fmt.Errorf("RDMA is required: %w", err))
	}
	return c, nil
}

// prefer dials by RDMA unless that has failed lately, and else by TCP.
func (a *attempt) prefer(ctx context.Context, patience time.Duration) (net.Conn, error) {
	why, remembered := peers.recall(a.to)
	var cause error
	if !remembered {
		c, err := a.run(ctx, patience, true)
		if err == nil {
			return c, nil
		}
		if dns, ok := errors.AsType[*net.DNSError](err); ok {
			return nil, &net.OpError{Op: "dial", Net: a.to.network, Err: dns}
		}
		why, cause = a.reason(err), err
	}
	c, err := a.dialPlain(ctx)
	if err != nil {
		if ctx.Err() == nil {
			peers.unreachable(a.to)
		}
		return nil, err
	}
	count(func(s *Stats) { *why.counter(&s.Fallbacks)++ })
	if !remembered && peers.remember(a, why) {
		level := slog.LevelInfo
		// A plain server is no failure, and the adapter has logged a handshake.
		if why == notOffered || a.stage() == connecting {
			level = slog.LevelDebug
		}
		a.logger().Log(ctx, level, "falling back to TCP", "peer", a.to.address, "err", cause)
	}
	return c, nil
}
