package rc

import (
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/verbs"
)

// watchDelay is how long a completion can wait for a caller before a watcher polls it.
const watchDelay = 250 * time.Millisecond

// watcher has a lane polled a while after a completion, so that a failure ends a
// connection although no call is made. It does not run while the lane is idle.
type watcher struct {
	timer *time.Timer
	// urgent counts the open channels of Ticket.Done, for which there is no delay.
	urgent  atomic.Int32
	onEvent func()
}

// start runs poll after watchDelay. poll takes the lock, and calls arm.
func (w *watcher) start(poll func()) {
	w.timer = time.AfterFunc(watchDelay, poll)
	w.onEvent = func() {
		w.timer.Reset(watchDelay)
		if w.urgent.Load() > 0 { // read afterwards, or hurry's Reset could be undone
			w.timer.Reset(0)
		}
	}
}

// arm asks for the next poll after the next completion.
func (w *watcher) arm(lane *verbs.Lane) {
	if !lane.Notify(w.onEvent) {
		w.onEvent()
	}
}

func (w *watcher) hurry() {
	if w.urgent.Add(1) == 1 {
		w.timer.Reset(0)
	}
}
