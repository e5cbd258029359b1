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

// turnsByDevice has a *sync.Mutex for each device name.
var turnsByDevice sync.Map

// turns runs the destructions of one event channel.
type turns struct {
	turn            *sync.Mutex // the device's; taken with no other lock held
	length, timeout time.Duration
	log             *slog.Logger
	abandoned       atomic.Int32 // tasks that still run though their callers have left
}

func newTurns(device string, log *slog.Logger) *turns {
	turn, _ := turnsByDevice.LoadOrStore(device, new(sync.Mutex))
	return &turns{turn: turn.(*sync.Mutex), length: turnLength, timeout: destroyTimeout, log: log}
}

// take runs commands in the device's turn, which ends early if they are stuck.
func (t *turns) take(commands func() error) error {
	t.turn.Lock()
	end := sync.OnceFunc(t.turn.Unlock)
	defer end()
	defer time.AfterFunc(t.length, end).Stop()
	return commands()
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

// await returns k's result, or errStuck. While an abandoned task still runs it does
// not wait at all, or a Close of many cm_ids would pay the time limit for each.
func (t *turns) await(k *task) error {
	if t.abandoned.Load() == 0 {
		select {
		case <-k.done:
			return k.err
		case <-time.After(t.timeout):
			t.log.Warn("a cm_id is left to the kernel", "err", errStuck)
		}
	}
	t.abandoned.Add(1)
	go func() {
		<-k.done
		t.abandoned.Add(-1)
	}()
	return errStuck
}
