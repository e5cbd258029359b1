package cm

import (
	"context"
	"errors"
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

func (a *adapter) Dial(ctx context.Context, address string, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error) {
	return a.dial(ctx, preparing(a, (*adapter).prepare, cfg), address, privateData)
}

func (a *adapter) DialPrepared(ctx context.Context, p *rc.Prepared, address string, privateData []byte) (*rc.Endpoint, error) {
	take, unused := a.prepared(ctx, p)
	defer unused()
	return a.dial(ctx, take, address, privateData)
}

func (a *adapter) DialStream(ctx context.Context, address string, cfg *rc.StreamConfig) (net.Conn, error) {
	conn, err := DialStream(ctx, a, cfg, requestTo(address))
	if err != nil {
		return nil, netError("dial", a.manager.describe(err, "dial ", address))
	}
	return conn, nil
}

func (a *adapter) dial(ctx context.Context, prepare preparer, address string, privateData []byte) (*rc.Endpoint, error) {
	ep, err := run(ctx, a, func(ctx context.Context) (*rc.Endpoint, error) {
		return a.dialRC(ctx, prepare, requestTo(address), privateData)
	})
	return ep, a.manager.describe(err, "dial ", address)
}

// Requester sends a request by calling Transport.Dial.
type Requester func(ctx context.Context, t Transport, local Offer) (Handshake, error)

func requestTo(address string) Requester {
	return func(ctx context.Context, t Transport, local Offer) (Handshake, error) {
		return t.Dial(ctx, address, local)
	}
}

func (a *adapter) dialRC(ctx context.Context, prepare preparer, request Requester, privateData []byte) (*rc.Endpoint, error) {
	if err := checkPrivateData(privateData, a.manager.RequestData); err != nil {
		return nil, err
	}
	p, err := prepare(ctx)
	if err != nil {
		return nil, err
	}
	local := offerRC(p, privateData)
	h, err := request(ctx, a.transport, local)
	if err != nil {
		a.cleanUp(ctx, noPeer, func() { closePrepared(p) })
		return nil, err
	}
	return a.connectRC(ctx, h, p, local, func(ctx context.Context, ep *rc.Endpoint) error {
		if a.manager.Probe {
			if err := ep.Probe(ctx); err != nil {
				return err
			}
		}
		return h.Confirm()
	})
}

func (a *adapter) DialUD(ctx context.Context, u *ud.Endpoint, address string, privateData []byte) (*ud.Peer, error) {
	peer, err := WithUD(ctx, a, u, func(ctx, _ context.Context, t Transport) (*ud.Peer, error) {
		if err := checkPrivateData(privateData, a.manager.UDRequestData); err != nil {
			return nil, err
		}
		local := a.offerUD(u, privateData)
		h, err := t.Dial(ctx, address, local)
		if err != nil {
			return nil, err
		}
		return a.connectUD(ctx, h, u, local, func(context.Context) error { return h.Confirm() })
	})
	return peer, a.manager.describe(err, "dial ", address)
}
