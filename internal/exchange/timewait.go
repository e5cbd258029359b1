package exchange

import (
	"time"

	"github.com/purerdma/purerdma/internal/dcm"
)

// timeWait remembers the requests and replies of ended handshakes, so that a
// repetition gets the same answer and starts nothing.
type timeWait struct {
	answers map[origin]*dcm.Datagram // nil for one that needs no answer
	order   []remembered             // the oldest first
}

type remembered struct {
	origin origin
	until  time.Time
}

func (w *timeWait) add(o origin, answer *dcm.Datagram, until time.Time) {
	if len(w.order) == MaxRemembered {
		w.dropOldest()
	}
	if w.answers == nil {
		w.answers = map[origin]*dcm.Datagram{}
	}
	w.answers[o], w.order = answer, append(w.order, remembered{o, until})
}

func (w *timeWait) dropOldest() {
	delete(w.answers, w.order[0].origin)
	if w.order = w.order[1:]; len(w.order) == 0 {
		*w = timeWait{} // a map never shrinks
	}
}

func (w *timeWait) expire(now time.Time) {
	for len(w.order) > 0 && !w.order[0].until.After(now) {
		w.dropOldest()
	}
}

// due is a second late, so that one Tick forgets many.
func (w *timeWait) due() time.Time {
	if len(w.order) == 0 {
		return time.Time{}
	}
	return w.order[0].until.Add(time.Second)
}
