package rc

import (
	"fmt"
	"os"
	"strings"

	"github.com/purerdma/purerdma/uverbs"
)

// Access is what a peer may do to shared memory.
type Access uint8

// The kinds of access. RemoteRead alone makes a read-only handle.
const (
	RemoteRead Access = 1 << iota
	RemoteWrite
	RemoteAtomic

	everyAccess = RemoteRead | RemoteWrite | RemoteAtomic
)

// String returns the kinds that are set, as in "read|write".
func (a Access) String() string {
	var set []string
	for i, name := range []string{"read", "write", "atomic"} {
		if a&(1<<i) != 0 {
			set = append(set, name)
		}
	}
	if rest := a &^ everyAccess; rest != 0 || a == 0 {
		set = append(set, fmt.Sprintf("%#x", uint8(rest)))
	}
	return strings.Join(set, "|")
}

func (a Access) check() error {
	if a == 0 || a&^everyAccess != 0 {
		return fmt.Errorf("access %v is not a set of RemoteRead, RemoteWrite and RemoteAtomic: %w", a, os.ErrInvalid)
	}
	return nil
}

func (a Access) verbs() (v uverbs.Access) {
	if a&RemoteRead != 0 {
		v |= uverbs.AccessRemoteRead
	}
	if a&RemoteWrite != 0 {
		v |= uverbs.AccessRemoteWrite | uverbs.AccessLocalWrite
	}
	if a&RemoteAtomic != 0 {
		v |= uverbs.AccessRemoteAtomic | uverbs.AccessLocalWrite
	}
	return v
}

// Grant is memory that is open to peers, under a key of its own that the device
// enforces. The same bytes may be in several Grants and Regions, each of which
// counts against RLIMIT_MEMLOCK; [Endpoint.ShareRegion] and [Grant.Buffer] avoid
// that. It is safe for concurrent use.
type Grant struct {
	registration
	access Access
	key    uint32
	memory *Region
}

func newGrant(pd *uverbs.PD, mr *uverbs.MR, access Access) *Grant {
	g := &Grant{registration: newRegistration(mr), access: access, key: mr.RKey()}
	g.memory = &Region{registration: registration{mr: mr, closed: g.closed}, pd: pd, writable: access != RemoteRead}
	return g
}

// Share opens buf, a slice or a mapping of the caller's own, to the peer of any
// endpoint on pd that has, or guesses, the key. buf stays pinned until the
// Grant is revoked. Go's memory model knows nothing of the peer's writes: read
// what it wrote only after a message has told of it.
func Share(pd *uverbs.PD, buf []byte, access Access) (*Grant, error) {
	if err := access.check(); err != nil {
		return nil, opError("share", err)
	}
	mr, err := register(pd, buf, access.verbs())
	if err != nil {
		return nil, opError("share", err)
	}
	return newGrant(pd, mr, access), nil
}

// ShareDMABuf is [Share] for the memory that [RegisterDMABuf] takes.
func ShareDMABuf(pd *uverbs.PD, fd int, offset uint64, length int, access Access) (*Grant, error) {
	if err := access.check(); err != nil {
		return nil, opError("share", err)
	}
	mr, err := registerDMABuf(pd, fd, offset, length, access.verbs())
	if err != nil {
		return nil, opError("share", err)
	}
	return newGrant(pd, mr, access), nil
}

// Share is [Share] on the endpoint's PD, for a Grant that is revoked when the
// endpoint closes at the latest. See also [Config.PrivatePD].
func (e *Endpoint) Share(buf []byte, access Access) (g *Grant, err error) {
	err = e.own(func() (*registration, error) {
		if g, err = Share(e.pd, buf, access); err != nil {
			return nil, err
		}
		return &g.registration, nil
	})
	return g, err
}

// Remote returns the handle to give the peer.
func (g *Grant) Remote() Remote {
	return Remote{addr: g.memory.mr.Addr(), length: g.memory.mr.Len(), key: g.key, access: g.access}
}

// Buffer returns the shared memory for this side's own operations, which so need
// no Region. If it was registered for RemoteRead alone, it is read-only here too.
func (g *Grant) Buffer() Buffer { return g.memory.Buffer() }

// Revoke closes the memory to peers and, unless a Region holds it, unpins it.
// A peer that still uses the handle loses its connection. It is idempotent.
func (g *Grant) Revoke() error { return opError("revoke", g.close()) }
