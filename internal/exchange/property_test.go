package exchange_test

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/exchange"
)

// A party is the application on one side of an attempt.
type party struct {
	*side
	established, closed, aborted bool
}

func (p *party) open() bool {
	return p.established && !p.closed && !p.aborted && !p.heard(exchange.PeerClosed, exchange.PeerAborted)
}

// An attempt is one dial, and what the applications did about it.
type attempt struct {
	kind              dcm.QPType
	dialer, listener  party
	asked             int // how often the listener's application saw the request
	rejected, ignored bool
}

// A world runs applications that act at random over a network that loses, repeats and reorders.
type world struct {
	*network
	*rand.Rand
	attempts []*attempt
}

func (w *world) within(d time.Duration) time.Duration {
	// Most delays are short, so that calls and datagrams race at every scale.
	return time.Duration(w.Int64N(int64(d)) >> w.IntN(12))
}

func (w *world) chance(percent int) bool { return w.IntN(100) < percent }

// mayEnd has the party give up at any step, or close once it is connected.
func (w *world) mayEnd(p *party) {
	if w.chance(15) {
		w.after(w.within(5*time.Second), func() {
			if !p.closed {
				p.aborted = true
				p.Abort()
			}
		})
	}
}

func (w *world) establish(p *party) {
	p.established = true
	if w.chance(40) {
		w.after(w.within(time.Second), func() {
			p.closed = p.open()
			p.Close()
		})
	}
}

func (w *world) dial(from, to *node) {
	a := &attempt{kind: dcm.RC}
	if w.chance(25) {
		a.kind = dcm.UD
	}
	a.dialer.side = from.dial(to, a.kind, strconv.Itoa(len(w.attempts)))
	w.attempts = append(w.attempts, a)
	w.mayEnd(&a.dialer)
	a.dialer.onEvent = func(e exchange.Event) {
		if e == exchange.Replied {
			w.after(w.within(time.Second), func() {
				if a.dialer.Confirm() {
					w.establish(&a.dialer)
				}
			})
		}
	}
}

func (w *world) serve(at *node, l *exchange.Listener) {
	c := l.Take()
	if c == nil {
		return
	}
	token := string(c.Told().PrivateData)
	i, err := strconv.Atoi(token)
	require.NoError(w.t, err)
	a := w.attempts[i]
	a.asked++
	a.listener.side = c.Owner().(*side)
	a.listener.onEvent = func(e exchange.Event) {
		if e == exchange.Established {
			w.establish(&a.listener)
		}
	}
	w.mayEnd(&a.listener)
	w.after(w.within(time.Second), func() {
		switch {
		case w.chance(15):
			a.rejected = c.Reject([]byte("no " + token))
		case w.chance(5):
			a.ignored = true
		default:
			c.Accept(at.offer(a.kind, "yes "+token))
		}
	})
}

func (a *attempt) check(t *testing.T, number int) {
	dialer, listener := &a.dialer, &a.listener
	state := fmt.Sprintf("attempt %d: %+v, dialer heard %v", number, *a, dialer.events)
	require.LessOrEqual(t, a.asked, 1, state)
	if a.asked == 0 {
		require.True(t, dialer.aborted, "the request never arrived: "+state)
		return
	}
	state += fmt.Sprintf(", listener heard %v", listener.events)

	if dialer.heard(exchange.Replied) {
		require.Equal(t, fmt.Sprint("yes ", number), string(dialer.Told().PrivateData), state)
	}
	if dialer.heard(exchange.Rejected) || a.rejected && !dialer.aborted {
		require.True(t, a.rejected && dialer.heard(exchange.Rejected), state)
		require.Equal(t, fmt.Sprint("no ", number), string(dialer.Told().PrivateData), state)
	}
	if !dialer.aborted && !listener.aborted && !a.rejected && !a.ignored {
		require.True(t, dialer.established && listener.established, "nobody gave up: "+state)
	}
	if listener.established {
		require.True(t, dialer.established, state)
	}
	if a.kind == dcm.UD {
		return
	}
	require.Equal(t, dialer.open(), listener.open(), "half-open: "+state)
	for _, ends := range [][2]*party{{dialer, listener}, {listener, dialer}} {
		one, other := ends[0], ends[1]
		if other.heard(exchange.PeerClosed) {
			require.True(t, one.closed, "an abort looked like a close: "+state)
		}
		if one.closed && !other.closed && !other.aborted {
			require.True(t, other.heard(exchange.PeerClosed), "a close was not delivered: "+state)
		}
	}
}

func TestNoLossRepetitionOrReorderingBreaksAHandshake(t *testing.T) {
	seeds := uint64(2000)
	if testing.Short() {
		seeds = 300
	}
	heard := map[exchange.Event]int{}
	for seed := range seeds {
		passed := t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			for _, a := range runWorld(t, seed) {
				for _, p := range []party{a.dialer, a.listener} {
					for i := 0; p.side != nil && i < len(p.events); i++ {
						heard[p.events[i]]++
					}
				}
			}
		})
		require.True(t, passed)
	}
	for _, e := range []exchange.Event{
		exchange.Established, exchange.Rejected, exchange.Refused, exchange.TimedOut, exchange.PeerLeft,
		exchange.PeerClosed, exchange.PeerAborted, exchange.Acknowledged,
	} {
		require.NotZero(t, heard[e], "no world had event %d", e)
	}
}

func runWorld(t *testing.T, seed uint64) []*attempt {
	w := &world{network: newNetwork(t), Rand: rand.New(rand.NewPCG(seed, 0))}
	// A network that stays this bad can outlast any timeout, so it recovers before half of that.
	loss, copies, recovery := w.IntN(90), w.IntN(50), w.now.Add(8*time.Second)
	w.fate = func(*dcm.Datagram) (delays []time.Duration) {
		if w.now.After(recovery) {
			return []time.Duration{w.within(10 * time.Millisecond)}
		}
		for arrives := !w.chance(loss); arrives; arrives = w.chance(copies) {
			delays = append(delays, w.within(30*time.Second))
		}
		return delays
	}
	for range 3 {
		// The ids wrap around, and are alike on all nodes.
		at := w.add(exchange.Config{QPN: 17, FirstID: 1<<32 - 5, MaxPending: 3 + w.IntN(20)})
		l := at.listen()
		at.onRequest = func() { w.after(w.within(time.Second), func() { w.serve(at, l) }) }
	}
	for range 30 {
		w.after(w.within(2*time.Second), func() { w.dial(w.nodes[w.IntN(3)], w.nodes[w.IntN(3)]) })
	}
	w.run(3 * timeout)
	for i, a := range w.attempts {
		a.check(t, i)
	}

	for _, a := range w.attempts {
		a.dialer.Close()
	}
	w.run(2 * exchange.TimeWait)
	for _, at := range w.nodes {
		s := at.Stats()
		require.Equal(t, exchange.Stats{Dropped: s.Dropped, Repeated: s.Repeated}, s, "records are left")
		require.Zero(t, at.Due(), "a timer is left")
	}
	return w.attempts
}
