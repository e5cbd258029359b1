package cma

import (
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// Destroying a cm_id sends the reject or disconnect that it still owes, on the
// device's QP 1, and sleeps until that send has completed. The send fails if the
// cm_id's address has gone or its interface is set down. When two such failures
// overlap, Linux 6.1's rxe can leave a send in the queue for good, and no signal
// ends the sleep.
//
// So the process destroys one cm_id of a device at a time. That leaves the sends
// of other processes, of the kernel's timers and of handshakes in flight, and so
// the wait has a limit too.

const (
	// turnLength is when the next destruction stops waiting for one that is stuck.
	turnLength = time.Second
	// destroyTimeout is when its caller does, and the kernel starts to complain.
	destroyTimeout = 10 * time.Second
)

var errStuck = fmt.Errorf("the kernel has not freed a cm_id whose last message is stuck in the device; "+
	"it and its event channel are freed in the background if that ends: %w", os.ErrDeadlineExceeded)

// line is where the destructions of one device wait, whichever adapter they are of.
type line struct {
	turn  sync.Mutex   // taken with no other lock held
	stuck atomic.Int32 // destructions that have outlasted their turn, and still run
}

// lines has a *line for each device name.
var lines sync.Map

// turns runs the destructions of one event channel.
type turns struct {
	line      *line
	length    time.Duration
	log       *slog.Logger
	abandoned atomic.Int32 // tasks that still run though their callers have left
}

func newTurns(device string, log *slog.Logger) *turns {
	l, _ := lines.LoadOrStore(device, new(line))
	return &turns{line: l.(*line), length: turnLength, log: log}
}

// take runs commands in the device's turn, which ends early if they are stuck.
func (t *turns) take(commands func() error) error {
	t.line.turn.Lock()
	overrun := time.AfterFunc(t.length, func() {
		t.line.stuck.Add(1)
		t.line.turn.Unlock()
	})
	err := commands()
	if overrun.Stop() {
		t.line.turn.Unlock()
	} else {
		t.line.stuck.Add(-1)
	}
	return err
}

// task is work that may never end, and so has a goroutine to itself.
type task struct {
	done chan struct{}
	err  error // set when done is closed
}

func startTask(work func() error) *task {
	k := &task{done: make(chan struct{})}
	go func() {
		defer close(k.done)
		k.err = work()
	}()
	return k
}

// await returns k's result, or errStuck. It sits out a line that is only long. While
// an abandoned task still runs it does not wait at all, or a Close of many cm_ids
// would pay the time limit for each.
func (t *turns) await(k *task) error {
	for t.abandoned.Load() == 0 {
		select {
		case <-k.done:
			return k.err
		case <-time.After(destroyTimeout):
		}
		if t.line.stuck.Load() > 0 {
			t.log.Warn("a cm_id is left to the kernel", "err", errStuck)
			break
		}
	}
	t.abandoned.Add(1)
	go func() {
		<-k.done
		t.abandoned.Add(-1)
	}()
	return errStuck
}
