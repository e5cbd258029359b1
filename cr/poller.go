package cr

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
)

// Poller is one goroutine and one epoll descriptor that serve any number of
// listeners and records. Its work on each wake-up follows the sockets that are
// ready and the timers that are due, not the number of records. Its methods
// are safe for concurrent use.
type Poller struct {
	recordsRef
	cfg     Config
	records *record.Table
	epoll   *sys.Epoll // closed after the last listener and record
	done    chan struct{}
	buffer  [256]byte // the goroutine's; holds all that a peer may ever send

	// The order of locks is Listener.mu, conn.mu, Poller.mu, the table's. None is
	// held while a caller's function or the logger runs.
	mu           sync.Mutex
	listeners    map[uint64]*Listener
	lastListener uint64
}

// recordsRef lets the other managers of this module keep their records here.
type recordsRef = record.Ref

// Listeners' ids in the epoll set follow this, which no record's reaches.
const listenerIDs = 1 << 63

// NewPoller starts a poller, which the caller must Close.
func NewPoller(cfg *Config) (*Poller, error) {
	c, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	epoll, err := sys.NewEpoll()
	if err != nil {
		return nil, fmt.Errorf("cr: start the poller: %w", err)
	}
	records := record.NewTable(c.Logger, epoll.Wake)
	p := &Poller{
		recordsRef: records.Ref(), cfg: c, records: records, epoll: epoll, done: make(chan struct{}),
		listeners: map[uint64]*Listener{}, lastListener: listenerIDs,
	}
	go p.run()
	return p, nil
}

// Close closes every listener, destroys and reaps every record, and returns
// when the goroutine has done so. Blocked and later calls fail with an error
// that wraps net.ErrClosed. Connected peers see a crash unless
// Record.Disconnect came first. Close is idempotent and returns nil. It must
// not be called from a function that the poller runs.
func (p *Poller) Close() error {
	p.records.Stop(errPollerClosed)
	<-p.done
	return nil
}

func (p *Poller) run() {
	defer close(p.done)
	defer p.epoll.Close()
	for p.records.RunDue() {
		if err := p.epoll.Wait(p.dispatch); err != nil {
			p.records.Stop(fmt.Errorf("%w after epoll failed: %w", errPollerClosed, err))
		}
	}
	p.mu.Lock()
	listeners := slices.Collect(maps.Values(p.listeners))
	p.mu.Unlock()
	for _, l := range listeners {
		_ = l.Close() // it never fails
	}
	p.records.ReapAll()
}

func (p *Poller) dispatch(id uint64) {
	if c, found := p.records.Find(id).(*conn); found {
		c.locked(c.receive)
		return
	}
	p.mu.Lock()
	l := p.listeners[id]
	p.mu.Unlock()
	if l != nil {
		l.serveBacklog()
	}
}
