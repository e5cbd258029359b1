package adapter

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/route"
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

// DialStream prepares a stream's endpoint, has dial connect it, and starts the
// stream. dial takes the Prepared over.
func (b *Base) DialStream(ctx context.Context, cfg *rc.StreamConfig,
	dial func(context.Context, *rc.Prepared) (*rc.Endpoint, error),
) (net.Conn, error) {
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

// CheckPrepared refuses an endpoint that is not of this adapter.
func (b *Base) CheckPrepared(p *rc.Prepared) error {
	if p == nil || p.Device() != b.Device {
		return fmt.Errorf("the endpoint was not prepared on this adapter's PD: %w", os.ErrInvalid)
	}
	return nil
}

// CheckUD refuses an endpoint that is not of this adapter.
func (b *Base) CheckUD(u *ud.Endpoint) error {
	if u == nil || u.Device() != b.Device {
		return fmt.Errorf("the UD endpoint is not from this adapter's NewUD: %w", os.ErrInvalid)
	}
	return nil
}

// CheckPrivateData refuses more than a manager can carry.
func CheckPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%d bytes of private data, and the limit is %d: %w", len(data), limit, os.ErrInvalid)
	}
	return nil
}
