package cm

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// figures has an adapter's open endpoints, and the sums of the closed ones. Its
// lock is never held while an endpoint is asked.
type figures struct {
	mu    sync.Mutex
	rc    map[*rc.Endpoint]*connection
	ud    map[*ud.Endpoint]bool
	total manager.Stats
}

// connection is an RC handshake and what became of it. figures.mu guards the rest.
type connection struct {
	Handshake
	since   time.Time
	failure error
	closed  bool // a group can close its member before add
}

func (f *figures) add(ep *rc.Endpoint, c *connection) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.rc == nil {
		f.rc = map[*rc.Endpoint]*connection{}
	}
	if !c.closed {
		f.rc[ep], c.since = c, time.Now()
	}
	f.total.Connections++
}

func (f *figures) retire(ep *rc.Endpoint, c *connection) {
	s := ep.Stats()
	f.mu.Lock()
	defer f.mu.Unlock()
	c.closed = true
	if f.rc[ep] != nil {
		delete(f.rc, ep)
		AddRC(&f.total.RC, s)
	}
}

func (f *figures) addUD(u *ud.Endpoint) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ud == nil {
		f.ud = map[*ud.Endpoint]bool{}
	}
	f.ud[u] = true
}

func (f *figures) retireUD(u *ud.Endpoint) {
	s := u.Stats()
	s.Peers = 0
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.ud, u)
	addUD(&f.total.UD, s)
}

// failed counts and logs a connection that has ended. Its record does both for a handshake.
func (a *adapter) failed(c *connection, cause error) {
	if !c.Record().Established() {
		return
	}
	a.figures.mu.Lock()
	c.failure = cause
	a.figures.total.ConnectionsFailed++
	a.figures.mu.Unlock()
	a.host.Log.Info("connection failed", "record", c.Record().ID(),
		"local", c.LocalAddr().String(), "remote", c.RemoteAddr().String(), "err", cause)
}

func (a *adapter) Stats() manager.Stats {
	f := &a.figures
	f.mu.Lock()
	s, connections, datagrams := f.total, slices.Collect(maps.Keys(f.rc)), slices.Collect(maps.Keys(f.ud))
	f.mu.Unlock()
	for _, ep := range connections {
		AddRC(&s.RC, ep.Stats())
	}
	for _, u := range datagrams {
		addUD(&s.UD, u.Stats())
	}
	s.Handshakes, s.Objects, s.DatagramsDropped = a.host.Poller.Stats(), a.host.Device.Stats(), s.UD.Dropped
	return s
}

func (a *adapter) Connections() []manager.Connection {
	a.figures.mu.Lock()
	open, now := maps.Clone(a.figures.rc), time.Now()
	a.figures.mu.Unlock()
	list := make([]manager.Connection, 0, len(open))
	for ep, c := range open {
		info := ep.Info()
		entry := manager.Connection{
			Local: ep.LocalAddr().String(), Remote: ep.RemoteAddr().String(), Age: now.Sub(c.since), State: manager.StateOpen,
			Device: a.host.Device.Name(), Port: a.host.Port, GIDIndex: info.Path.GIDIndex, RemoteLID: info.Path.LID,
			MTU: info.MTU, QPN: info.QPN, RemoteQPN: info.RemoteQPN, Stats: ep.Stats(),
		}
		if info.Path.GID != (uverbs.GID{}) {
			entry.RemoteGID = info.Path.GID.Addr()
		}
		if c.Record().State() != record.Connected {
			entry.State = manager.StateDisconnected
		}
		a.figures.mu.Lock()
		if c.failure != nil {
			entry.State, entry.Err = manager.StateFailed, c.failure.Error()
		}
		a.figures.mu.Unlock()
		list = append(list, entry)
	}
	slices.SortFunc(list, func(a, b manager.Connection) int { return cmp.Compare(b.Age, a.Age) })
	return list
}

// AddRC adds s to sum.
func AddRC(sum *rc.Stats, s rc.Stats) {
	sum.BytesSent += s.BytesSent
	sum.BytesReceived += s.BytesReceived
	sum.MessagesSent += s.MessagesSent
	sum.MessagesReceived += s.MessagesReceived
	sum.Sends += s.Sends
	sum.Writes += s.Writes
	sum.Reads += s.Reads
	sum.Atomics += s.Atomics
	errs := &sum.Errors
	errs.Refused += s.Errors.Refused
	errs.PeerLost += s.Errors.PeerLost
	errs.Unreachable += s.Errors.Unreachable
	errs.Aborted += s.Errors.Aborted
	errs.TooLarge += s.Errors.TooLarge
	errs.Framing += s.Errors.Framing
	errs.RemoteAccess += s.Errors.RemoteAccess
	errs.Other += s.Errors.Other
}

func addUD(sum *ud.Stats, s ud.Stats) {
	sum.Peers += s.Peers
	sum.Evicted += s.Evicted
	sum.Dropped += s.Dropped
	sum.MessagesSent += s.MessagesSent
	sum.MessagesReceived += s.MessagesReceived
	sum.BytesSent += s.BytesSent
	sum.BytesReceived += s.BytesReceived
	sum.TooLarge += s.TooLarge
	sum.SendsFailed += s.SendsFailed
}
