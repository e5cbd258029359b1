package cr

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi/sockcall"
)

// Poller is one goroutine and one epoll descriptor that serve any number of
// listeners and records. Its work on each wake-up follows the sockets that are
// ready and the timers that are due, not the number of records. Its methods
// are safe for concurrent use.
type Poller struct {
	cfg Config

	// The goroutine parks in the runtime on file, which wraps epfd. The file's
	// read deadline is both its timer and its doorbell, so waking it takes no
	// system call. epfd is closed after the last listener and record.
	epfd int
	file *os.File
	done chan struct{}

	// The order of locks is Listener.mu, Record.mu, Poller.mu. None is held
	// while a caller's function or the logger runs.
	mu        sync.Mutex
	closed    error     // why no new work is taken
	wakeAt    time.Time // file's read deadline; zero for none
	lastID    uint64    // events carry an id, which unlike an fd is never reused
	records   map[uint64]*Record
	listeners map[uint64]*Listener
	marked    []*Record // to be reaped
	buffered  []*Record // hold input that their new state can use
	paused    map[*Listener]struct{}
	resumeAt  time.Time // when the paused listeners try again

	requestTimers, handshakeTimers, wordTimers timerQueue

	counts         [StateDestroy + 1]int
	reaped, failed uint64
}

// reapBatch is how many records are reaped between looks at the sockets, so
// that freeing an endpoint with many peers does not stall other handshakes.
const reapBatch = 64

// atOnce is a deadline that has always passed.
var atOnce = time.Unix(1, 0)

// NewPoller starts a poller, which the caller must Close.
func NewPoller(cfg *Config) (*Poller, error) {
	c, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	p := &Poller{
		cfg:             c,
		done:            make(chan struct{}),
		records:         map[uint64]*Record{},
		listeners:       map[uint64]*Listener{},
		paused:          map[*Listener]struct{}{},
		requestTimers:   timerQueue{limit: c.HandshakeTimeout / 2},
		handshakeTimers: timerQueue{limit: c.HandshakeTimeout},
		wordTimers:      timerQueue{limit: grace},
	}
	conn, err := p.openEpoll()
	if err != nil {
		return nil, fmt.Errorf("cr: start the poller: %w", err)
	}
	go p.run(conn)
	return p, nil
}

func (p *Poller) openEpoll() (conn syscall.RawConn, err error) {
	if p.epfd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(p.epfd, true)
	p.file = os.NewFile(uintptr(p.epfd), "epoll")
	if err == nil {
		// This fails if the runtime could not take the file on.
		err = p.file.SetReadDeadline(time.Time{})
	}
	if err == nil {
		conn, err = p.file.SyscallConn()
	}
	if err != nil {
		_ = p.file.Close()
	}
	return conn, err
}

// Close closes every listener, destroys and reaps every record, and returns
// when the goroutine has done so. Blocked and later calls fail with an error
// that wraps net.ErrClosed. Connected peers see a crash unless
// Record.Disconnect came first. Close is idempotent and returns nil. It must
// not be called from a function that the poller runs.
func (p *Poller) Close() error {
	p.stop(errPollerClosed)
	<-p.done
	return nil
}

func (p *Poller) stop(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed == nil {
		p.closed = cause
		p.wakeBy(atOnce)
	}
}

// wakeBy has the goroutine do its chores no later than t. Wake-ups coalesce,
// since only an earlier time changes anything. It needs p.mu.
func (p *Poller) wakeBy(t time.Time) {
	if p.wakeAt.IsZero() || t.Before(p.wakeAt) {
		p.setWake(t)
	}
}

func (p *Poller) setWake(t time.Time) {
	p.wakeAt = t
	_ = p.file.SetReadDeadline(t) // fails only once the goroutine has closed the file
}

// watch adds fd to the epoll set or changes its events. They are
// level-triggered, so one read or accept for each is enough and no socket can
// starve the others.
func (p *Poller) watch(op, fd int, id uint64, events uint32) error {
	event := unix.EpollEvent{Events: events, Fd: int32(id), Pad: int32(id >> 32)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.epfd, op, fd, &event))
}

func (p *Poller) run(conn syscall.RawConn) {
	defer close(p.done)
	var (
		events  [128]unix.EpollEvent
		n       int
		pollErr error
	)
	poll := func(uintptr) bool {
		for {
			if n, pollErr = sockcall.Ready(p.epfd, events[:]); pollErr != unix.EINTR {
				return n != 0
			}
		}
	}
	for {
		err := conn.Read(poll)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			// Read did not look, and a stream of wake-ups must not starve
			// the sockets.
			poll(0)
			err = nil
		}
		if err = errors.Join(err, pollErr); err != nil {
			p.stop(fmt.Errorf("%w after epoll failed: %w", errPollerClosed, err))
			break
		}
		for _, event := range events[:n] {
			p.dispatch(uint64(uint32(event.Fd)) | uint64(event.Pad)<<32)
		}
		if !p.doChores() {
			break
		}
	}
	p.shutDown()
}

func (p *Poller) dispatch(id uint64) {
	p.mu.Lock()
	r, l := p.records[id], p.listeners[id]
	p.mu.Unlock()
	switch {
	case r != nil:
		r.step(r.socketReady)
	case l != nil:
		l.socketReady()
	}
}

// doChores does what wakeBy was called for, if its time has come. It reports
// whether the poller is still open.
func (p *Poller) doChores() bool {
	now := time.Now()
	p.mu.Lock()
	open := p.closed == nil
	if !open || p.wakeAt.IsZero() || p.wakeAt.After(now) {
		p.mu.Unlock()
		return open
	}
	p.setWake(time.Time{})
	p.resumeListeners(now)
	marked, buffered := p.marked, p.buffered
	p.marked, p.buffered = nil, nil
	if len(marked) > reapBatch {
		marked, p.marked = marked[:reapBatch], marked[reapBatch:]
		p.wakeBy(atOnce)
	}
	p.mu.Unlock()

	for _, r := range buffered {
		r.step(r.consume)
	}
	p.expireTimers(now)
	for _, r := range marked {
		r.reap()
	}
	return true
}

// shutDown runs once p.closed is set, so neither table can grow.
func (p *Poller) shutDown() {
	p.mu.Lock()
	cause := p.closed
	listeners := slices.Collect(maps.Values(p.listeners))
	records := slices.Collect(maps.Values(p.records))
	p.mu.Unlock()
	for _, l := range listeners {
		_ = l.Close()
	}
	// Mark all before reaping any: an attachment may wait for a caller that
	// is blocked on another record.
	for _, r := range records {
		r.destroy(cause)
	}
	for _, r := range records {
		r.reap()
	}
	p.mu.Lock()
	p.marked, p.buffered = nil, nil
	p.mu.Unlock()
	_ = p.file.Close()
}
