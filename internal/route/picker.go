package route

import (
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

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
		entry, err := p.Device.GID(p.Port, *p.Index)
		if err == nil && !w.reaches(entry.GID) {
			err = FamilyError(w.Peer, entry.GID)
		}
		return entry, err
	}
	if entry, ok := p.recall(w); ok {
		return entry, nil
	}
	entries, err := p.Device.GIDs(p.Port)
	if err != nil {
		return uverbs.GIDEntry{}, err
	}
	s := &snapshot{make([]candidate, len(entries)), time.Now()}
	for i, e := range entries {
		s.table[i] = candidate{e, owned(e)}
	}
	p.last.Store(s)
	if chosen, ok := best(s.table, w); ok {
		return chosen.GIDEntry, nil
	}
	return uverbs.GIDEntry{}, p.explain(entries, w)
}

// recall chooses from the last table, which spares reading a thousand entries.
func (p *Picker) recall(w Want) (uverbs.GIDEntry, bool) {
	s := p.last.Load()
	if s == nil {
		return uverbs.GIDEntry{}, false
	}
	c, ok := best(s.table, w)
	unrouted := !w.Local.IsValid() || w.Local.IsLoopback()
	if !ok || !w.isLocal(c.GID) && (!unrouted || time.Since(s.taken) > tableLifetime) {
		return uverbs.GIDEntry{}, false
	}
	now, err := p.Device.GID(p.Port, c.Index)
	return now, err == nil && now.GID == c.GID && now.Type == c.Type
}

func (p *Picker) explain(entries []uverbs.GIDEntry, w Want) error {
	where := fmt.Sprintf("port %d of %s", p.Port, p.Device.Name())
	if attr, err := p.Device.Port(p.Port); err == nil && attr.State != uverbs.PortActive {
		return fmt.Errorf("%w (%s)", uverbs.ErrPortDown, where)
	}
	var ours []string
	for _, e := range entries {
		if e.Type != uverbs.GIDTypeRoCEv1 {
			ours = append(ours, e.GID.String())
		}
	}
	if ours == nil {
		return fmt.Errorf("%w: %s has no RoCE v2 entry; give its interface an IP address", uverbs.ErrNoGID, where)
	}
	return fmt.Errorf("%w: the peer's GID %v is %s, and %s has only %s; give both an address of one family",
		uverbs.ErrNoGID, w.Peer, family(w.Peer), where, strings.Join(ours, ", "))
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

// owned asks the kernel by binding a socket, which works where netlink is refused.
func owned(e uverbs.GIDEntry) bool {
	domain, addr := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: e.GID, ZoneId: uint32(e.Ifindex)})
	if ip := e.GID.Addr(); ip.Is4() {
		domain, addr = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4()}
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(fd) }()
	return unix.Bind(fd, addr) == nil
}
