package main

import (
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// meter times a client's iterations. Only the atomics are for other goroutines.
type meter struct {
	done     atomic.Int64 // iterations that have been completed
	stopping atomic.Bool  // set by an interrupt

	start   time.Time
	elapsed time.Duration // at the last reading of the clock
	rtt     histogram
}

func (m *meter) begin() { m.start, m.elapsed = time.Now(), 0 }

// record counts n iterations that began at since and end now. It reads the
// clock once, and that reading is also the start of whatever comes next.
func (m *meter) record(n int, since time.Duration) {
	m.skip()
	m.rtt.add(m.elapsed - since)
	m.done.Add(int64(n))
}

// lap counts one iteration that began when the last ended.
func (m *meter) lap() { m.record(1, m.elapsed) }

// skip lets the time since the last reading count for no iteration.
func (m *meter) skip() { m.elapsed = time.Since(m.start) }

// showProgress keeps a line up to date if w is a terminal, and stop erases it.
func (m *meter) showProgress(w io.Writer, total int) (stop func()) {
	if !isTerminal(w) {
		return func() {}
	}
	const eraseLine = "\r\x1b[K"
	var shown bool
	stopTicks := every(500*time.Millisecond, func() {
		done := m.done.Load()
		_, _ = fmt.Fprintf(w, "%s%d of %d (%d%%)", eraseLine, done, total, 100*done/int64(total))
		shown = true
	})
	return func() {
		if stopTicks(); shown {
			_, _ = io.WriteString(w, eraseLine)
		}
	}
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	_, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS)
	return err == nil
}
