package route

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// How long a table may serve for a choice that a new address could improve.
const tableLifetime = time.Second

// Picker chooses source GIDs on one port. It is safe for concurrent use.
type Picker struct {
	Device *uverbs.Device
	Port   int
	// Index, if set, overrides the choice.
	Index *int

	last atomic.Pointer[snapshot]
}

type snapshot struct {
	table []candidate
	taken time.Time
}

// Pick returns the entry to send from. The kernel has just confirmed it, since
// indices move when a link goes down and comes back.
func (p *Picker) Pick(w Want) (uverbs.GIDEntry, error) {
	if p.Index != nil {
		return p.fixed(w)
	}
	if entry, ok := p.recall(w); ok {
		return entry, nil
	}
	entries, err := p.read()
	if err != nil {
		return uverbs.GIDEntry{}, err
	}
	s := &snapshot{candidates(p.Device.Driver(), entries), time.Now()}
	p.last.Store(s)
	if chosen, ok := best(s.table, w); ok {
		return chosen.GIDEntry, nil
	}
	return uverbs.GIDEntry{}, noGID(p.Device.Name(), p.Port, s.table, w)
}

// Default returns the entry that serves when neither a route nor a peer calls for
// another.
func (p *Picker) Default() (uverbs.GIDEntry, error) {
	if err := p.CheckPort(); err != nil {
		return uverbs.GIDEntry{}, err
	}
	return p.Pick(Want{})
}

// CheckPort returns an error that wraps uverbs.ErrPortDown if the port is down.
func (p *Picker) CheckPort() error {
	attr, err := p.Device.Port(p.Port)
	if err == nil && attr.State != uverbs.PortActive {
		return portDown(p.Device.Name(), p.Port)
	}
	return err
}

func portDown(device string, port int) error {
	return fmt.Errorf("%w (port %d of %s); bring its interface up, or check its cable", uverbs.ErrPortDown, port, device)
}

// read returns the table of an active port. One that is down keeps some of its
// entries, and a choice among those would hide the cause.
func (p *Picker) read() ([]uverbs.GIDEntry, error) {
	if err := p.CheckPort(); err != nil {
		return nil, err
	}
	return p.Device.GIDs(p.Port)
}

func (p *Picker) fixed(w Want) (uverbs.GIDEntry, error) {
	entry, err := p.Device.GID(p.Port, *p.Index)
	switch {
	case err == nil && !w.reaches(entry.GID):
		err = FamilyError(w.Peer, entry.GID)
	case errors.Is(err, uverbs.ErrNoGID):
		entries, readErr := p.read()
		if readErr != nil {
			return entry, fmt.Errorf("%w: %w", err, readErr)
		}
		err = fmt.Errorf("%w, which has %s; indices move, so leave the index out to have one chosen", err, list(entries))
	}
	return entry, err
}

// recall chooses from the last table, which spares reading a thousand entries.
func (p *Picker) recall(w Want) (uverbs.GIDEntry, bool) {
	s := p.last.Load()
	if s == nil {
		return uverbs.GIDEntry{}, false
	}
	c, ok := best(s.table, w)
	unrouted := !w.Local.IsValid() || w.Local.IsLoopback()
	if !ok || !w.isLocal(c.GIDEntry) && (!unrouted || time.Since(s.taken) > tableLifetime) {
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
