package route

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// maxChoices is the most GIDs that a request has room for.
const maxChoices = 10

// Offer is what a dialer can send from. It is made before the listener's GID is known.
type Offer struct {
	// Plain is for a listener that does not choose: uDAPL, or an earlier release.
	Plain Source
	// Choices are the RoCE v2 entries for a listener that does, the best first.
	// There are none if Plain says it all.
	Choices []Source
}

// Offer returns the sources of a dialer whose handshake travels from local to remote.
func (p *Picker) Offer(local, remote netip.Addr) (Offer, error) {
	w := Want{Local: local}
	first, s, err := p.pick(w)
	if err != nil {
		return Offer{}, err
	}
	return s.offer(first, w, remote, p.Index != nil, &p.routes), nil
}

func (s *snapshot) offer(first Source, w Want, remote netip.Addr, fixed bool, n network) Offer {
	direct := w.isLocal(first.GIDEntry)
	if direct { // the address that was dialed is probably the listener's GID
		first.MTU = n.way(first.GIDEntry, remote.WithZone("")).mtu()
	}
	o := Offer{Plain: first}
	if first.Type == uverbs.GIDTypeRoCEv2 {
		o.Choices = []Source{first}
	}
	if o.Choices != nil && !fixed {
		for _, c := range rivals(ranked(s.table, w)) {
			isNew := !slices.ContainsFunc(o.Choices, func(known Source) bool { return known.GID == c.GID })
			if isNew && len(o.Choices) < maxChoices && (!direct || c.GID.Addr().Is4() == w.Local.Is4()) {
				o.Choices = append(o.Choices, s.source(c, c.way(netip.Addr{}, n)))
			}
		}
	}
	if zero, isV1 := s.indexZeroV1(); isV1 && !fixed {
		o.Plain = s.source(zero, zero.way(netip.Addr{}, n))
	}
	// Without a list, a listener takes a link-local GID for index 0, which may be RoCE v1.
	if len(o.Choices) == 1 && o.Plain.Index == first.Index && (scopeOf(first.GID.Addr()) != linkLocal || fixed && first.Index == 0) {
		o.Choices = nil
	}
	return o
}

// indexZeroV1 returns the entry that uDAPL uses, if that is RoCE v1. Then its peer must use it too,
// since v1 finds a link-local peer by the MAC address in that GID.
func (s *snapshot) indexZeroV1() (candidate, bool) {
	if len(s.table) == 0 {
		return candidate{}, false
	}
	return s.table[0], s.table[0].Index == 0 && s.table[0].Type == uverbs.GIDTypeRoCEv1
}

// Answer returns a listener's source for a request that came to local. taken is the index of the
// dialer's GID among choices, which are in the dialer's order, or -1 for plain.
func (p *Picker) Answer(local netip.Addr, plain uverbs.GID, choices []uverbs.GID) (source Source, taken int, err error) {
	source, taken, err = pickAmong(choices, local, p.Pick)
	if len(choices) == 0 || err == nil && source.Type != uverbs.GIDTypeRoCEv2 {
		taken = -1
		source, err = p.answerPlain(Want{Local: local, Peer: plain})
	}
	if err != nil {
		return source, taken, err
	}
	return source, taken, p.CheckDialed(local, source)
}

func (p *Picker) answerPlain(w Want) (Source, error) {
	source, s, err := p.pick(w)
	if s != nil && p.Index == nil && w.peer().Is6() && scopeOf(w.peer()) == linkLocal && !w.Local.IsLinkLocalUnicast() {
		if zero, isV1 := s.indexZeroV1(); isV1 {
			return p.Pick(Want{Peer: w.Peer, From: zero.GID, RoCEv1: true})
		}
	}
	return source, err
}

// pickAmong returns the first of peers that has the best kind of route. Where the routes say
// nothing it takes the one that is most like its source. If no peer has a source, it returns the first error.
func pickAmong(peers []uverbs.GID, local netip.Addr, pick func(Want) (Source, error)) (chosen Source, taken int, firstErr error) {
	var top []int
	for i, peer := range peers {
		w := Want{Local: local, Peer: peer}
		source, err := pick(w)
		if err != nil {
			firstErr = cmp.Or(firstErr, err)
			continue
		}
		if source.reach == byOwnRoute || source.reach != unrouted && w.isLocal(source.GIDEntry) && i == 0 {
			return source, i, nil
		}
		merits := []int{int(source.reach), score(source.reach != byDefaultRoute) * commonPrefix(source.GID, peer)}
		if slices.Compare(merits, top) > 0 {
			chosen, taken, top = source, i, merits
		}
	}
	if top != nil {
		return chosen, taken, nil
	}
	return chosen, taken, firstErr
}

// OtherDeviceError is a listener's refusal of a dial to an address of another RDMA device.
type OtherDeviceError struct{ Dialed, Listening string }

// Error is short, so that a rejection has room for it.
func (e *OtherDeviceError) Error() string {
	return fmt.Sprintf("the address is on %s, and the listener on %s", e.Dialed, e.Listening)
}

// Unwrap returns ENETUNREACH.
func (*OtherDeviceError) Unwrap() error { return sys.ENETUNREACH }

// CheckDialed returns an *OtherDeviceError if source has no route to its peer, and the request
// came to an address of another device. With a route, that device only carries the handshake.
func (p *Picker) CheckDialed(local netip.Addr, source Source) error {
	if source.reach != unrouted {
		return nil
	}
	if s := p.last.Load(); s == nil || (port{table: s.table}).has(local, ipoibLinks) {
		return nil
	}
	ports, _ := survey(nil) // a device that cannot be opened is no help to the dialer
	ipoib := sync.OnceValue(ipoibLinks)
	for _, other := range ports {
		switch {
		case !other.has(local, ipoib):
		case other.device != p.Device.Name():
			return &OtherDeviceError{other.device, p.Device.Name()}
		case other.number != p.Port:
			return &OtherDeviceError{fmt.Sprintf("%s/%d", other.device, other.number), fmt.Sprintf("%s/%d", other.device, p.Port)}
		}
	}
	return nil
}
