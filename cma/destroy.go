package cma

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/verbs"
)

// DESTROY_ID sends the reject or disconnect that the cm_id still owes, on the
// device's QP 1, and sleeps until that send has completed. The send fails if the
// cm_id's address has gone or its interface is set down. On a device with the quirk
// SerialCMDestroy, two such failures that overlap can leave a send queued for good,
// and no signal ends the sleep.
//
// So the process destroys one cm_id of such a device at a time. That leaves the
// sends of other processes, of the kernel's timers and of handshakes in flight, and
// so the wait has a limit too.
const (
	// maxLockHold limits how long one DESTROY_ID blocks the next.
	maxLockHold = time.Second
	// destroyTimeout limits how long a caller waits for one. The kernel warns then too.
	destroyTimeout = 10 * time.Second
)

var errStuck = fmt.Errorf("the kernel has not freed a cm_id within %v; "+
	"it and its event channel are freed in the background if that ends: %w", destroyTimeout, os.ErrDeadlineExceeded)

// deviceLock serialises the destructions of one device, whichever adapter they are of.
type deviceLock struct {
	sync.Mutex              // taken with no other lock held
	overdue    atomic.Int32 // destructions that have outlasted maxLockHold, and still run
}

// deviceLocks has a *deviceLock for each device name.
var deviceLocks sync.Map

// destroyer runs the destructions of one event channel.
type destroyer struct {
	pool     verbs.Pool
	lock     *deviceLock // nil without the quirk
	hold     time.Duration
	log      *slog.Logger
	timedOut atomic.Int32 // destructions that have outlasted destroyTimeout, and not ended
}

func newDestroyer(device string, quirks provider.Quirks, log *slog.Logger) *destroyer {
	d := &destroyer{hold: maxLockHold, log: log}
	if quirks.Has(provider.SerialCMDestroy) {
		lock, _ := deviceLocks.LoadOrStore(device, new(deviceLock))
		d.lock = lock.(*deviceLock)
	}
	return d
}

// run runs commands under the device's lock, which it releases early if they are stuck.
func (d *destroyer) run(commands func()) {
	if d.lock != nil {
		d.lock.Lock()
		overrun := time.AfterFunc(d.hold, func() {
			d.lock.overdue.Add(1)
			d.lock.Unlock()
		})
		defer func() {
			if overrun.Stop() {
				d.lock.Unlock()
			} else {
				d.lock.overdue.Add(-1)
			}
		}()
	}
	commands()
}

// await waits for done, however long the queue, unless a destruction is stuck. While
// one that has timed out still runs it does not wait at all, or a Close of many
// cm_ids would pay the time limit for each.
func (d *destroyer) await(ctx context.Context, done <-chan struct{}) error {
	for d.timedOut.Load() == 0 {
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			verbs.AwaitCleanUp(ctx, done)
			return ctx.Err()
		case <-time.After(destroyTimeout):
		}
		if d.lock != nil && d.lock.overdue.Load() > 0 {
			d.log.Warn("a cm_id is left to the kernel", "err", errStuck)
			d.timedOut.Add(1)
			go func() {
				<-done
				d.timedOut.Add(-1)
			}()
		}
	}
	return errStuck
}
