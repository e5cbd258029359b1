package route

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// tableLifetime is how long a table serves a choice that is not the route's own
// address. No event tells that an address has moved to another namespace.
const tableLifetime = time.Second

// Picker chooses source GIDs on one port. It is safe for concurrent use.
type Picker struct {
	Device *uverbs.Device
	Port   int
	// Index, if set, overrides the choice.
	Index *int

	last atomic.Pointer[snapshot]
}

// Source is the local end of a path.
type Source struct {
	uverbs.GIDEntry
	LID uint16
}

// snapshot is an active port as it was read. It holds until the next port event.
type snapshot struct {
	events uint64
	taken  time.Time
	lid    uint16
	table  []candidate
	// locals are the route addresses that the table was read for. Any other may
	// belong to a new entry whose event is still on its way.
	locals []netip.Addr
}

// Pick returns the entry to send from. The kernel has just confirmed it, since
// indices move when a link goes down and comes back.
func (p *Picker) Pick(w Want) (Source, error) {
	device := verbs.DeviceOf(p.Device)
	s := &snapshot{events: device.PortEvents(), taken: time.Now()}
	if last := p.last.Load(); last != nil && last.events == s.events {
		if entry, ok := p.recall(last, w); ok {
			return Source{entry, last.lid}, nil
		}
		s.locals = slices.Clone(last.locals)
	}
	attr, err := p.activePort()
	if err != nil {
		return Source{}, err // a port that is down keeps some entries, which would hide the cause
	}
	entries, err := p.Device.GIDs(p.Port)
	if err != nil {
		return Source{}, err
	}
	s.lid, s.table = attr.LID, candidates(device.Caps.Quirks, entries)
	if !slices.Contains(s.locals, w.Local) {
		s.locals = append(s.locals, w.Local)
	}
	p.last.Store(s)
	if p.Index != nil {
		entry, err := p.Fixed(w)
		return Source{entry, s.lid}, err
	}
	if chosen, ok := best(s.table, w); ok {
		return Source{chosen.GIDEntry, s.lid}, nil
	}
	return Source{}, noGID(p.Device.Name(), p.Port, s.table, w)
}

// Default returns the entry that serves when neither a route nor a peer calls for
// another.
func (p *Picker) Default() (uverbs.GIDEntry, error) {
	if err := p.CheckPort(); err != nil {
		return uverbs.GIDEntry{}, err
	}
	source, err := p.Pick(Want{})
	return source.GIDEntry, err
}

// Stranded reports whether a send from the entry at index would fail in this host:
// the entry has gone, or its interface is set down and so has no routes. One
// without a carrier keeps them. The interface must be in this network namespace.
func (p *Picker) Stranded(index int) bool {
	entry, err := p.Device.GID(p.Port, index)
	return errors.Is(err, uverbs.ErrNoGID) || err == nil && sys.InterfaceIsDown(entry.Ifindex)
}

// CheckPort returns an error that wraps uverbs.ErrPortDown if the port is down.
func (p *Picker) CheckPort() error {
	_, err := p.activePort()
	return err
}

func (p *Picker) activePort() (uverbs.PortAttr, error) {
	attr, err := p.Device.Port(p.Port)
	if err == nil && attr.State != uverbs.PortActive {
		err = portDown(p.Device.Name(), p.Port)
	}
	return attr, err
}

func portDown(device string, port int) error {
	return fmt.Errorf("%w (port %d of %s); bring its interface up, or check its cable", uverbs.ErrPortDown, port, device)
}

// Fixed returns the entry at Index, which must be set. The port may be down.
func (p *Picker) Fixed(w Want) (uverbs.GIDEntry, error) {
	entry, err := p.Device.GID(p.Port, *p.Index)
	switch {
	case err == nil && !w.reaches(entry.GID):
		err = FamilyError(w.Peer, entry.GID)
	case errors.Is(err, uverbs.ErrNoGID):
		entries, readErr := p.Device.GIDs(p.Port)
		if readErr = cmp.Or(p.CheckPort(), readErr); readErr != nil {
			return entry, fmt.Errorf("%w: %w", err, readErr)
		}
		err = fmt.Errorf("%w, which has %s; indices move, so leave the index out to have one chosen", err, list(entries))
	}
	return entry, err
}

// recall chooses from a snapshot, which spares reading a thousand entries.
func (p *Picker) recall(s *snapshot, w Want) (uverbs.GIDEntry, bool) {
	if p.Index != nil {
		entry, err := p.Fixed(w)
		return entry, err == nil
	}
	c, ok := best(s.table, w)
	if !ok || !w.isLocal(c.GIDEntry) && (!slices.Contains(s.locals, w.Local) || time.Since(s.taken) > tableLifetime) {
		return uverbs.GIDEntry{}, false
	}
	now, err := p.Device.GID(p.Port, c.Index)
	return now, err == nil && now.GID == c.GID && now.Type == c.Type && now.Ifindex == c.Ifindex
}

// noGID says why best found nothing in table.
func noGID(device string, port int, table []candidate, w Want) error {
	entries := make([]uverbs.GIDEntry, len(table))
	for i, c := range table {
		entries[i] = c.GIDEntry
	}
	where := fmt.Sprintf("port %d of %s", port, device)
	if !slices.ContainsFunc(entries, usable) {
		return fmt.Errorf("%w: %s has no RoCE v2 entry; give its interface an IP address", uverbs.ErrNoGID, where)
	}
	return fmt.Errorf("%w: the peer's GID %v is %s, and %s has only %s; give both an address of one family",
		uverbs.ErrNoGID, w.Peer, family(w.Peer), where, list(entries))
}

func list(entries []uverbs.GIDEntry) string {
	var texts []string
	for _, e := range entries {
		if usable(e) {
			texts = append(texts, fmt.Sprintf("%v (index %d)", e.GID, e.Index))
		}
	}
	return cmp.Or(strings.Join(texts, ", "), "no RoCE v2 entry")
}

// FamilyError describes two GIDs that cannot talk, and is nil if they can.
func FamilyError(peer, ours uverbs.GID) error {
	if family(peer) == family(ours) {
		return nil
	}
	return fmt.Errorf("%w: the peer's GID %v is %s, and ours, %v, is %s; choose a GID index of the peer's family",
		uverbs.ErrNoGID, peer, family(peer), ours, family(ours))
}

func family(gid uverbs.GID) string {
	if gid.Addr().Is4() {
		return "IPv4"
	}
	return "IPv6"
}
