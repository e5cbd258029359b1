package route

import (
	"context"
	"net/netip"
	"slices"

	"github.com/purerdma/purerdma/internal/sys"
)

// Via returns the context for a handshake's socket to remote. The socket follows the main
// route, unless a rule on one of the port's addresses, or its VRF, has a better one.
func (p *Picker) Via(ctx context.Context, remote netip.Addr) context.Context {
	if scopeOf(remote) != routable {
		return ctx
	}
	return sys.WithOrigin(ctx, remembered(&p.routes, &p.routes.origins, remote, func() sys.Origin {
		s, _ := p.current() // the handshake reports a port that is down
		if s == nil {
			return sys.Origin{}
		}
		return origin(s.table, remote, &p.routes, sys.FindRoute)
	}))
}

func origin(table []candidate, remote netip.Addr, n network, find func(sys.Origin, netip.Addr) (sys.Route, bool, error)) sys.Origin {
	socket := n.source(remote)
	if slices.ContainsFunc(table, func(c candidate) bool { return c.GID.Addr() == socket }) {
		return sys.Origin{}
	}
	c, rail, _ := best(table, Want{Peer: remote.As16()}, n)
	if rail.reach <= unknown || scopeOf(c.GID.Addr()) != routable {
		return sys.Origin{}
	}
	main, found, err := find(sys.Origin{}, remote)
	switch {
	case err != nil:
	case !found || rail.bits > main.Bits:
		return originOf(c.GIDEntry)
	case rail.bits == main.Bits && rail.bits > 0:
		// Without a rule, two interfaces are on one network, and the main route's serves.
		if ruled, found, _ := find(sys.Origin{Addr: c.GID.Addr()}, remote); found && ruled.Ifindex == c.Ifindex {
			return originOf(c.GIDEntry)
		}
	}
	return sys.Origin{}
}
