package cm

import (
	"context"
	"net"
	"net/netip"

	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
)

// This file is for package rdmanet, which answers look-ups itself, on one UDP port
// for all devices.

// Unlisted is a Transport that can listen with no UDP socket.
type Unlisted interface {
	// ListenUnlisted takes any free port of the handshake QP, for every address.
	ListenUnlisted() (UnlistedBinding, error)
}

// UnlistedBinding is a Binding whose look-ups its owner answers.
type UnlistedBinding interface {
	Binding
	// Answer answers a look-up that came to local.
	Answer(q lookup.Question, local netip.Addr) (lookup.Answer, error)
}

// ListenUnlisted is ListenStream for an adapter whose transport is Unlisted. The
// streams come from the Binding that filter returns.
func ListenUnlisted(on manager.Adapter, cfg *rc.StreamConfig, filter func(UnlistedBinding) Binding) (net.Listener, error) {
	a := on.(*adapter)
	l, err := a.listenStream(cfg, func(context.Context) (Binding, error) {
		binding, err := a.transport.(Unlisted).ListenUnlisted()
		if err != nil {
			return nil, err
		}
		return filter(binding), nil
	})
	if err != nil {
		return nil, err
	}
	return l, nil
}

// DialStream is the adapter's DialStream with a request of the caller's making, and with bare errors.
func DialStream(ctx context.Context, on manager.Adapter, cfg *rc.StreamConfig, request Requester) (*rc.Conn, error) {
	a := on.(*adapter)
	return run(ctx, a, func(ctx context.Context) (*rc.Conn, error) {
		ep, err := a.dialRC(ctx, preparing(a, (*adapter).prepareStream, cfg), request, nil)
		if err != nil {
			return nil, err
		}
		return rc.StreamClient(ctx, ep)
	})
}
