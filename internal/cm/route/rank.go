package route

import (
	"math/bits"
	"net/netip"
	"slices"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// candidate is a GID table entry, and whether this network namespace has its
// address. The table also shows the addresses of other namespaces.
type candidate struct {
	uverbs.GIDEntry
	owned bool
}

// Want is what is known when a source GID is chosen. Either field may be zero.
type Want struct {
	// Local is the address that the route to the peer leaves from.
	Local netip.Addr
	// Peer is the GID to reach.
	Peer uverbs.GID
}

// isLocal reports whether e has the route's address. VLANs of one interface
// share a link-local address, so the zone must match too.
func (w Want) isLocal(e uverbs.GIDEntry) bool {
	if !w.Local.IsValid() || w.Local.As16() != e.GID {
		return false
	}
	index, err := sys.InterfaceIndex(w.Local.Zone())
	return err == nil && (index == 0 || e.Ifindex == 0 || index == e.Ifindex)
}

// usable rules RoCE v1 out: it is not routed, and does not talk to v2.
func usable(e uverbs.GIDEntry) bool { return e.Type != uverbs.GIDTypeRoCEv1 }

func (w Want) reaches(gid uverbs.GID) bool {
	return w.Peer == uverbs.GID{} || w.Peer.Addr().Is4() == gid.Addr().Is4()
}

// model returns the address that the GID should resemble, if there is one.
func (w Want) model() (netip.Addr, bool) {
	if w.Peer != (uverbs.GID{}) {
		return w.Peer.Addr(), true
	}
	return w.Local, w.Local.IsValid() && !w.Local.IsLoopback()
}

// best returns the usable entry that ranks highest, and of equals the first.
func best(table []candidate, w Want) (chosen candidate, found bool) {
	var top merits
	for _, c := range table {
		if !usable(c.GIDEntry) || !w.reaches(c.GID) {
			continue
		}
		if r := rank(c, w); !found || slices.Compare(r[:], top[:]) > 0 {
			chosen, top, found = c, r, true
		}
	}
	return chosen, found
}

// merits holds what speaks for a candidate, the weightiest first.
type merits [7]int

func rank(c candidate, w Want) merits {
	ip := c.GID.Addr()
	model, hasModel := w.model()
	var prefix int
	if hasModel {
		prefix = commonPrefix(c.GID, model.As16())
	}
	return merits{
		score(w.Peer == uverbs.GID{} || ip.IsLinkLocalUnicast() == model.IsLinkLocalUnicast()),
		score(w.isLocal(c.GIDEntry)),
		score(c.owned),
		score(!ip.IsLinkLocalUnicast()),
		score(!hasModel || model.Is4() == ip.Is4()),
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
		if n += bits.LeadingZeros8(a[i] ^ b[i]); a[i] != b[i] {
			break
		}
	}
	return n
}
