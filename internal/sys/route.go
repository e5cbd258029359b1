package sys

import (
	"context"
	"net/netip"
)

// Route is an entry of the kernel's routing tables.
type Route struct {
	// Bits is the length of its prefix, which is zero for a default route.
	Bits int
	// MTU is zero unless the route sets one.
	MTU int
	// Ifindex is zero for a route with several next hops.
	Ifindex int
}

// Origin is a local address and its interface. The zero Origin leaves both to the kernel.
type Origin struct {
	Addr    netip.Addr
	Ifindex int
}

type originKey struct{}

// WithOrigin has the handshake that is dialed with ctx leave from o.
func WithOrigin(ctx context.Context, o Origin) context.Context {
	return context.WithValue(ctx, originKey{}, o)
}

// OriginOf returns what WithOrigin has set, or the zero Origin.
func OriginOf(ctx context.Context) Origin {
	o, _ := ctx.Value(originKey{}).(Origin)
	return o
}
