package route

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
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

	// picking makes a burst of handshakes wait as goroutines, and not as threads in the kernel.
	picking sync.Mutex
	last    atomic.Pointer[snapshot]
	routes  kernel
}

// Source is the local end of a path.
type Source struct {
	uverbs.GIDEntry
	LID uint16
	// MTU is the most that the GID's interface and the route to the peer carry. The endpoint applies the port's.
	MTU uverbs.MTU
	// NeedsGRH is set if a LID alone does not lead to this GID of an InfiniBand port.
	NeedsGRH bool

	reach reach
}

// IsRouted reports whether the GID's own interface is known to have a route to the peer.
func (s Source) IsRouted() bool { return s.reach > unknown }

// snapshot is an active port as it was read. It holds until the next port event.
type snapshot struct {
	events uint64
	taken  time.Time
	port   uverbs.PortAttr
	table  []candidate
	// locals are the handshake addresses that the table was read for. Any other may
	// belong to a new entry whose event is still on its way.
	locals []netip.Addr
}

func (s *snapshot) source(c candidate, w way) Source {
	return Source{
		GIDEntry: c.GIDEntry, LID: s.port.LID, MTU: w.mtu(), reach: w.reach,
		NeedsGRH: c.Type == uverbs.GIDTypeIB && (s.port.NeedsGRH || c.Index != 0),
	}
}

// Pick returns the entry to send from. The kernel has just confirmed it, since
// indices move when a link goes down and comes back.
func (p *Picker) Pick(w Want) (Source, error) {
	source, _, err := p.pick(w)
	return source, err
}

// current returns the port as it was last read, or reads it if an event has come since.
func (p *Picker) current() (*snapshot, error) {
	if last := p.last.Load(); last != nil && last.events == verbs.DeviceOf(p.Device).PortEvents() {
		return last, nil
	}
	_, s, err := p.pick(Want{})
	return s, err
}

// pick also returns the snapshot that it chose from.
func (p *Picker) pick(w Want) (Source, *snapshot, error) {
	p.picking.Lock()
	defer p.picking.Unlock()
	device := verbs.DeviceOf(p.Device)
	s := &snapshot{events: device.PortEvents(), taken: time.Now()}
	if last := p.last.Load(); last != nil && last.events == s.events {
		if source, err := p.choose(last, w); err == nil && p.holds(last, source, w) {
			return source, last, nil
		}
		s.locals = slices.Clone(last.locals)
	}
	var err error
	if s.port, err = p.activePort(); err != nil {
		return Source{}, nil, err // a port that is down keeps some entries, which would hide the cause
	}
	entries, err := p.Device.GIDs(p.Port)
	if err != nil {
		return Source{}, nil, err
	}
	s.table = candidates(device, p.Port, entries)
	if !slices.Contains(s.locals, w.Local) {
		s.locals = append(s.locals, w.Local)
	}
	p.last.Store(s)
	source, err := p.choose(s, w)
	return source, s, err
}

func (p *Picker) isFixed(w Want) bool { return p.Index != nil && w.From == uverbs.GID{} }

func (p *Picker) choose(s *snapshot, w Want) (Source, error) {
	if p.isFixed(w) {
		entry, err := p.Fixed(w)
		if err != nil {
			return Source{}, err
		}
		c := candidate{GIDEntry: entry}
		c.owned = slices.ContainsFunc(s.table, func(known candidate) bool { return known.owned && sameEntry(known.GIDEntry, entry) })
		return s.source(c, c.way(w.peer(), &p.routes)), nil
	}
	if c, way, found := best(s.table, w, &p.routes); found {
		return s.source(c, way), nil
	}
	return Source{}, noGID(p.Device.Name(), p.Port, s.table, w)
}

// holds reports whether a choice from an earlier snapshot stands, which spares reading a thousand entries.
func (p *Picker) holds(s *snapshot, source Source, w Want) bool {
	if p.isFixed(w) {
		return true
	}
	named := w.isLocal(source.GIDEntry) || w.From == source.GID
	if !named && (!slices.Contains(s.locals, w.Local) || time.Since(s.taken) > tableLifetime) {
		return false
	}
	now, err := p.Device.GID(p.Port, source.Index)
	return err == nil && sameEntry(now, source.GIDEntry)
}

func sameEntry(a, b uverbs.GIDEntry) bool {
	return a.Index == b.Index && a.GID == b.GID && a.Type == b.Type && a.Ifindex == b.Ifindex
}

// LargestMTU returns the most that a packet from any of the port's addresses carries.
func (p *Picker) LargestMTU() (largest uverbs.MTU, _ error) {
	first, s, err := p.pick(Want{})
	if err != nil || p.Index != nil {
		return first.MTU, err
	}
	for _, c := range rivals(ranked(s.table, Want{})) {
		largest = max(largest, c.way(netip.Addr{}, &p.routes).mtu())
	}
	return largest, nil
}

// MTU returns the MTU of the path from the entry at index to peer, and zero where it cannot tell.
func (p *Picker) MTU(peer uverbs.GID, index int) uverbs.MTU {
	if s, _ := p.current(); s != nil {
		if i := slices.IndexFunc(s.table, func(c candidate) bool { return c.Index == index }); i >= 0 {
			return s.table[i].way(Want{Peer: peer}.peer(), &p.routes).mtu()
		}
	}
	return 0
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
		err = portDown(p.Device.Name(), p.Port, attr.State)
	}
	return attr, err
}

func portDown(device string, port int, state uverbs.PortState) error {
	if state == uverbs.PortInit || state == uverbs.PortArmed {
		return fmt.Errorf("%w (port %d of %s is %v); it has a link, and no subnet manager has made it active", uverbs.ErrPortDown, port, device, state)
	}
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

// noGID says why best found nothing in table.
func noGID(device string, port int, table []candidate, w Want) error {
	var entries []uverbs.GIDEntry
	for _, c := range framed(table, w.RoCEv1) {
		entries = append(entries, c.GIDEntry)
	}
	where := fmt.Sprintf("port %d of %s", port, device)
	switch {
	case len(table) == 0:
		return fmt.Errorf("%w: %s has none; give its interface an IP address", uverbs.ErrNoGID, where)
	case len(entries) == 0:
		return fmt.Errorf("%w: the peer uses RoCE v1, and %s does not", uverbs.ErrNoGID, where)
	case w.From != uverbs.GID{} && w.reaches(w.From):
		return fmt.Errorf("%w: %s has only %s, and not %v", uverbs.ErrNoGID, where, list(entries), w.From)
	}
	return fmt.Errorf("%w: the peer's GID %v is %s, and %s has only %s; give both an address of one family",
		uverbs.ErrNoGID, w.Peer, family(w.Peer), where, list(entries))
}

func list(entries []uverbs.GIDEntry) string {
	var texts []string
	for _, e := range entries {
		kind := ""
		if e.Type == uverbs.GIDTypeRoCEv1 {
			kind = ", RoCE v1"
		}
		texts = append(texts, fmt.Sprintf("%v (index %d%s)", e.GID, e.Index, kind))
	}
	return cmp.Or(strings.Join(texts, ", "), "no entry")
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
