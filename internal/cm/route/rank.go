package route

import (
	"math/bits"
	"net/netip"
	"slices"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// candidate is a GID table entry. The table also shows the addresses of other
// network namespaces.
type candidate struct {
	uverbs.GIDEntry
	owned    bool // this namespace has the address, so its routes and interfaces apply
	borrowed bool // another has it, and it serves in place of ours
}

// Want is what is known when a source GID is chosen. Any field may be zero.
type Want struct {
	// Local is the address that the handshake travels by on this host.
	Local netip.Addr
	// Peer is the GID to reach.
	Peer uverbs.GID
	// From is the GID to send from, such as the one that a datagram came to.
	// It overrides Picker.Index.
	From uverbs.GID
	// RoCEv1 asks for that framing, which does not talk to v2.
	RoCEv1 bool
}

// isLocal reports whether e has the handshake's address. VLANs of one interface
// share a link-local address, so the zone must match too.
func (w Want) isLocal(e uverbs.GIDEntry) bool {
	if !w.Local.IsValid() || w.Local.As16() != e.GID {
		return false
	}
	index, err := sys.InterfaceIndex(w.Local.Zone())
	return err == nil && (index == 0 || e.Ifindex == 0 || index == e.Ifindex)
}

// peer returns the peer's IP address, if it is known.
func (w Want) peer() netip.Addr {
	if w.Peer == (uverbs.GID{}) {
		return netip.Addr{}
	}
	return w.Peer.Addr()
}

func (w Want) reaches(gid uverbs.GID) bool {
	return !w.peer().IsValid() || w.peer().Is4() == gid.Addr().Is4()
}

// framed returns the entries of one framing. RoCE v1 is not routed, so it serves only
// if it is asked for, or the port has nothing else.
func framed(table []candidate, v1 bool) []candidate {
	isV1 := func(c candidate) bool { return c.Type == uverbs.GIDTypeRoCEv1 }
	v1 = v1 || !slices.ContainsFunc(table, func(c candidate) bool { return !isV1(c) })
	return slices.DeleteFunc(slices.Clone(table), func(c candidate) bool { return isV1(c) != v1 })
}

// ranked returns the entries that could serve, the best first, and equals by index.
func ranked(table []candidate, w Want) []candidate {
	order := slices.DeleteFunc(framed(table, w.RoCEv1), func(c candidate) bool {
		return !w.reaches(c.GID) || w.From != uverbs.GID{} && w.From != c.GID
	})
	slices.SortStableFunc(order, func(a, b candidate) int {
		ofA, ofB := rank(a, w), rank(b, w)
		return slices.Compare(ofB[:], ofA[:])
	})
	return order
}

// rivals returns the leading entries of order that only a route can tell apart.
func rivals(order []candidate) []candidate {
	first := order[0]
	return slices.DeleteFunc(slices.Clone(order), func(c candidate) bool {
		return c.owned != first.owned || c.borrowed != first.borrowed || scopeOf(c.GID.Addr()) != scopeOf(first.GID.Addr())
	})
}

// best returns the first entry whose own interface has a route to the peer: the
// handshake's address, then the one that a socket would use, then the others by rank.
// If none has a route it returns the first of them.
func best(table []candidate, w Want, n network) (chosen candidate, _ way, found bool) {
	order := ranked(table, w)
	if len(order) == 0 {
		return chosen, way{}, false
	}
	peer := w.peer()
	if order = rivals(order); !order[0].owned || !peer.IsValid() {
		return order[0], order[0].way(peer, n), true
	}
	if len(order) > 1 {
		source := n.source(peer)
		precedence := func(c candidate) int { return 2*score(w.isLocal(c.GIDEntry)) + score(c.GID.Addr() == source) }
		slices.SortStableFunc(order, func(a, b candidate) int { return precedence(b) - precedence(a) })
	}
	for _, c := range order {
		if way := c.way(peer, n); way.reach != unrouted {
			return c, way, true
		}
	}
	return order[0], order[0].way(peer, n), true
}

// way asks only about an address of this namespace, since an interface index means nothing in another.
func (c candidate) way(peer netip.Addr, n network) way {
	if !c.owned {
		return way{reach: unknown}
	}
	return n.way(c.GIDEntry, peer)
}

// scope orders addresses by how likely they are to be meant for RDMA. Every RoCE port has a
// link-local GID, so only another shows that someone has set it up.
type scope int

const (
	linkLocal scope = iota
	loopback
	routable
)

func scopeOf(ip netip.Addr) scope {
	switch {
	case ip.IsLinkLocalUnicast():
		return linkLocal
	case ip.IsLoopback():
		return loopback
	}
	return routable
}

// rank returns what speaks for a candidate, the weightiest first. The common prefix
// decides only where no route does: on InfiniBand, and for another namespace's addresses.
func rank(c candidate, w Want) [7]int {
	ip, model := c.GID.Addr(), w.peer()
	inPeersScope := !model.IsValid() || scopeOf(ip) == scopeOf(model)
	if !model.IsValid() && !w.Local.IsLoopback() {
		model = w.Local
	}
	var prefix int
	if model.IsValid() {
		prefix = commonPrefix(c.GID, model.As16())
	}
	return [...]int{
		score(inPeersScope),
		score(w.isLocal(c.GIDEntry)),
		score(c.owned || c.borrowed),
		int(scopeOf(ip)),
		score(!model.IsValid() || model.Is4() == ip.Is4()),
		score(ip.Is4()),
		prefix,
	}
}

func score(merit bool) int {
	if merit {
		return 1
	}
	return 0
}

func commonPrefix(a, b uverbs.GID) (n int) {
	for i := range a {
		n += bits.LeadingZeros8(a[i] ^ b[i])
		if a[i] != b[i] {
			break
		}
	}
	return n
}
