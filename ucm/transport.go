package ucm

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/exchange"
	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/internal/record"
)

// How long Close waits with no DREP coming: while a clean close is unanswered, which
// the peer would take for a crash, and otherwise.
const closeDrain, abortDrain = 1500 * time.Millisecond, 300 * time.Millisecond

// transport runs the handshake's state machine on the handshake QP. It implements
// cm.Transport, the machine's exchange.Env, and qpUser.
type transport struct {
	*cm.Host
	qp         handshakeQP
	answers    lookup.Cache
	badQueries atomic.Uint64
	failed     chan struct{} // closed when the handshake QP is beyond repair

	// mu guards the machine and the rest. It is released by unlock, which sets the
	// timer, and nothing that can sleep runs under it.
	mu       sync.Mutex
	machine  *exchange.Machine
	timer    *time.Timer
	timerDue time.Time // zero unless the timer runs
	err      error     // why nothing new can start
	bindings map[*exchange.Listener]*binding
	// cleanCloses counts the clean closes that wait for a DREP, and overdue, by peer,
	// those of them that an endpoint's Close has stopped waiting for.
	cleanCloses int
	overdue     map[exchange.Peer]int
	// lastAlive is the peer that last answered a dial or a ping, and when.
	lastAlive   exchange.Peer
	lastAliveAt time.Time
}

func (t *transport) description() *cm.Manager {
	return &cm.Manager{
		Name: "ucm", QKey: dcm.UDQKey, Probe: true, Start: t.start,
		RequestData: MaxPrivateData, ReplyData: MaxPrivateData, RejectData: MaxPrivateData,
		UDRequestData: MaxPrivateData, UDReplyData: MaxPrivateData,
	}
}

func (t *transport) start(host *cm.Host) (cm.Transport, error) {
	t.Host, t.bindings, t.overdue = host, map[*exchange.Listener]*binding{}, map[exchange.Peer]int{}
	t.failed = make(chan struct{})
	if err := t.qp.open(host, t); err != nil {
		return nil, fmt.Errorf("make the handshake QP: %w", errors.Join(err, t.qp.close()))
	}
	t.machine = exchange.New(exchange.Config{
		QPN: t.qp.qp.Number(), FirstID: rand.Uint32(), Timeout: host.Config.HandshakeTimeout, MaxPending: host.Config.MaxPending,
	}, t)
	t.timer = time.AfterFunc(time.Hour, t.tick)
	t.qp.startReader()
	return t, nil
}

// unlock brings the timer forward if the machine needs that, and releases t.mu.
func (t *transport) unlock() {
	if due := t.machine.Due(); t.err == nil && !due.IsZero() && (t.timerDue.IsZero() || due.Before(t.timerDue)) {
		t.timerDue = due
		t.timer.Reset(time.Until(due))
	}
	t.mu.Unlock()
}

func (t *transport) tick() {
	t.mu.Lock()
	defer t.unlock()
	t.timerDue = time.Time{}
	t.machine.Tick()
}

func (t *transport) Now() time.Time { return time.Now() }

func (t *transport) Send(to exchange.Route, d *dcm.Datagram, again bool) {
	t.qp.send(to, d.Encode(), again)
}

func (t *transport) receive(from exchange.Route, b []byte) {
	t.mu.Lock()
	defer t.unlock()
	t.machine.Receive(from, b)
}

func (t *transport) unreachable(to hostKey, cause error) {
	t.mu.Lock()
	defer t.unlock()
	for route, owner := range t.machine.Handshakes() {
		// A request that waits for the application has needed no AH yet.
		if h := owner.(*handshake); keyOf(route) == to && h.record.State() != record.AcceptingData {
			h.failLocked(cause)
		}
	}
}

func (t *transport) fail(cause error) {
	t.mu.Lock()
	defer t.unlock()
	t.failHandshakesLocked(cause)
	t.stopLocked(cause)
	close(t.failed)
}

func (t *transport) failHandshakesLocked(cause error) {
	for _, owner := range t.machine.Handshakes() {
		owner.(*handshake).failLocked(cause)
	}
}

func (t *transport) stopLocked(cause error) {
	t.err = cause
	t.timer.Stop()
}

func (t *transport) Close() error {
	t.mu.Lock()
	t.failHandshakesLocked(record.ErrDestroyed) // the requests that were never answered
	t.machine.Hurry()
	t.unlock()
	t.drain()
	t.mu.Lock()
	t.stopLocked(net.ErrClosed)
	t.unlock()
	return t.qp.close()
}

// drain waits until every DREQ is answered and every datagram has left, or the
// answers have stopped coming. No kernel will repeat them after the QP has gone.
func (t *transport) drain() {
	var since time.Time
	for fewest := exchange.MaxClosing + 1; ; {
		t.mu.Lock()
		closing, limit := t.machine.Stats().Closing, abortDrain
		if t.cleanCloses > 0 {
			limit = closeDrain
		}
		failed := t.err != nil
		t.unlock()
		if closing < fewest {
			fewest, since = closing, time.Now()
		}
		left := limit - time.Since(since)
		if failed || left <= 0 || closing == 0 && t.qp.isIdle() {
			return
		}
		select {
		case <-t.qp.progress:
		case <-time.After(left):
		}
	}
}

func (t *transport) stats() exchange.Stats {
	t.mu.Lock()
	defer t.unlock()
	return t.machine.Stats()
}
