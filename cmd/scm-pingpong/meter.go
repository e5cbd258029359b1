package main

import (
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"
)

// meter times a client's iterations. Other goroutines use only the atomic fields.
type meter struct {
	done     atomic.Int64 // iterations that have been completed
	stopping atomic.Bool  // set by an interrupt

	start   time.Time
	elapsed time.Duration // at the last reading of the clock
	rtt     histogram
}

// record counts n iterations that began at since and end now. It reads the
// clock once, and that reading is also the start of whatever comes next.
func (m *meter) record(n int, since time.Duration) {
	m.readClock()
	m.rtt.add(m.elapsed - since)
	m.done.Add(int64(n))
}

// recordOne counts one iteration that began when the last ended.
func (m *meter) recordOne() { m.record(1, m.elapsed) }

// readClock advances elapsed. Called alone, it leaves that time out of every iteration.
func (m *meter) readClock() { m.elapsed = time.Since(m.start) }

// showProgress keeps a line up to date if w is a terminal, and stop erases it.
// The run ends after total iterations or, if limit is not zero, that much time.
func (m *meter) showProgress(w io.Writer, total int, limit time.Duration) (stop func()) {
	file, _ := w.(*os.File)
	if info, err := file.Stat(); err != nil || info.Mode()&os.ModeCharDevice == 0 {
		return func() {}
	}
	const eraseLine = "\r\x1b[K"
	stopTicks := every(500*time.Millisecond, func() {
		if done := m.done.Load(); limit > 0 {
			_, _ = fmt.Fprintf(w, "%s%d in %v of %v", eraseLine, done, time.Since(m.start).Truncate(time.Second), limit)
		} else {
			_, _ = fmt.Fprintf(w, "%s%d of %d (%d%%)", eraseLine, done, total, 100*done/int64(total))
		}
	})
	return func() {
		stopTicks()
		_, _ = io.WriteString(w, eraseLine)
	}
}
