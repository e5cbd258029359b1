package cma

import (
	"encoding/binary"
	"sync"
	"syscall"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/verbs"
)

// transports has the *transport of each adapter's record table.
var transports sync.Map

func init() {
	description.Start = func(host *cm.Host) (cm.Transport, error) {
		t, err := start(host)
		transports.Store(host.Records, t)
		return t, err
	}
}

func (a *Adapter) transport() *transport {
	t, _ := transports.Load(record.TableOf(a.core))
	return t.(*transport)
}

// Raise gives each of the adapter's cm_ids an event, from the bytes that the
// kernel would write for it.
func (a *Adapter) Raise(kind uint32, status int32) {
	t := a.transport()
	for _, c := range t.liveIDs() {
		event := new(abi.CMEvent)
		raw := abi.Bytes(event)
		binary.NativeEndian.PutUint64(raw, c.key)
		binary.NativeEndian.PutUint32(raw[12:], kind)
		binary.NativeEndian.PutUint32(raw[16:], uint32(status))
		t.dispatch(event)
		clear(raw) // as the reader's next event would
	}
}

// StallRefusals lowers the cap on queued refusals, and sends none until resume.
func (a *Adapter) StallRefusals(limit int) (resume func()) {
	t, resumed := a.transport(), make(chan struct{})
	t.mu.Lock()
	defer t.mu.Unlock()
	t.refusalLimit = limit
	for range verbs.MaxWorkers {
		t.destroyer.pool.Go(refusalQueue, func() { <-resumed })
	}
	return sync.OnceFunc(func() { close(resumed) })
}

// RefuseWildcards makes a wildcard fail to listen once it is bound, after so many
// have succeeded. An iWARP device on the host does that.
func (a *Adapter) RefuseWildcards(after int) {
	a.transport().listen = func(c *id, on abi.Sockaddr) error {
		if on.AddrPort().Addr().IsUnspecified() {
			if after--; after < 0 {
				return syscall.EADDRINUSE
			}
		}
		return listen(c, on)
	}
}
