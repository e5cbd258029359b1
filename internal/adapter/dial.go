package adapter

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
)

// TryEach calls try for each of a name's addresses, until one has a listener.
// If none has, it returns the first error.
func TryEach[T any](ctx context.Context, address string, try func(netip.AddrPort) (T, error)) (none T, first error) {
	addrs, err := route.ResolveDial(ctx, address)
	if err != nil {
		return none, err
	}
	for _, addr := range addrs {
		made, err := try(addr)
		if _, rejected := errors.AsType[*cr.RejectError](err); err == nil || rejected || ctx.Err() != nil {
			return made, err
		}
		if first == nil {
			first = route.ExplainSocket(addr, err)
		}
	}
	return none, first
}

// Dialer is a manager's handshake. It takes the Prepared over.
type Dialer func(context.Context, *rc.Prepared) (*rc.Endpoint, error)

// Dial prepares an endpoint, and has dial connect it.
func (b *Base) Dial(ctx context.Context, cfg *rc.Config, dial Dialer) (*rc.Endpoint, error) {
	return Do(ctx, b, func(ctx context.Context) (*rc.Endpoint, error) {
		p, err := rc.Prepare(b.PD, b.Port, cfg)
		if err != nil {
			return nil, err
		}
		return dial(ctx, p)
	})
}

// DialPrepared checks p, and has dial connect it. It takes p over, even if it fails.
func (b *Base) DialPrepared(ctx context.Context, p *rc.Prepared, dial Dialer) (*rc.Endpoint, error) {
	if p != nil {
		defer p.Close()
	}
	return Do(ctx, b, func(ctx context.Context) (*rc.Endpoint, error) {
		if err := b.CheckPrepared(p); err != nil {
			return nil, err
		}
		return dial(ctx, p)
	})
}

// DialStream prepares a stream's endpoint, has dial connect it, and starts the stream.
func (b *Base) DialStream(ctx context.Context, cfg *rc.StreamConfig, dial Dialer) (net.Conn, error) {
	return Do(ctx, b, func(ctx context.Context) (net.Conn, error) {
		p, err := rc.PrepareStream(b.PD, b.Port, cfg)
		if err != nil {
			return nil, err
		}
		ep, err := dial(ctx, p)
		if err != nil {
			return nil, err
		}
		conn, err := rc.StreamClient(ctx, ep)
		if err != nil {
			return nil, err
		}
		return conn, nil
	})
}

// DialUD is Do for a dial from u, which it checks. Closing u ends the dial too.
func (b *Base) DialUD(ctx context.Context, u *ud.Endpoint, dial func(context.Context) (*ud.Peer, error)) (*ud.Peer, error) {
	return Do(ctx, b, func(ctx context.Context) (*ud.Peer, error) {
		if err := b.CheckUD(u); err != nil {
			return nil, err
		}
		b.mu.Lock()
		open := b.udOpen[u]
		b.mu.Unlock()
		if open != nil {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(open, cancel)()
			if peer, err := dial(ctx); err == nil || open.Err() == nil {
				return peer, err
			}
		}
		return nil, fmt.Errorf("the UD endpoint: %w", net.ErrClosed)
	})
}
