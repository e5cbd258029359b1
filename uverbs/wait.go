package uverbs

import (
	"context"

	"github.com/purerdma/purerdma/internal/verbs"
)

// WaitMode is how a goroutine waits for a completion.
type WaitMode uint8

const (
	// WaitAuto spins briefly, while recent spins have found completions, and then
	// sleeps. A sleeper costs no CPU and no thread.
	WaitAuto WaitMode = iota
	// WaitPoll never sleeps. It is the quickest, and occupies a CPU.
	WaitPoll
	// WaitSleep never spins.
	WaitSleep
	// WaitSolicited is WaitSleep that is woken by the arrival of a message sent
	// with [SendSolicited], and not by other successes. On some devices a failure
	// may not wake it either. It is for callers of [CQ.Wait]; endpoints refuse it.
	WaitSolicited
)

// String returns "auto", "poll", "sleep" or "solicited".
func (m WaitMode) String() string {
	return enumName("WaitMode", []string{"auto", "poll", "sleep", "solicited"}, int(m))
}

// Wait is [CQ.Poll] that waits for at least one completion. It allocates nothing.
func (cq *CQ) Wait(ctx context.Context, mode WaitMode, dst []Completion) (n int, err error) {
	if len(dst) == 0 {
		return 0, cq.obj.failure("wait on CQ", invalid("no room for a completion"))
	}
	if waitErr := cq.WaitUntil(ctx, mode, func() bool {
		n, err = cq.Poll(dst)
		return n > 0 || err != nil
	}); waitErr != nil {
		return 0, waitErr
	}
	return n, err
}

// WaitUntil lets several goroutines share a CQ, each waiting for something of
// its own. It calls done at once, and again whenever a completion has arrived
// or [CQ.Wake] was called, until done returns true, ctx ends, the CQ closes
// or the device fails.
//
// done must empty the CQ before it returns false, and record what it found for
// the other waiters under the lock that it polls with. WaitUntil holds no lock
// while it calls done, and allocates nothing.
func (cq *CQ) WaitUntil(ctx context.Context, mode WaitMode, done func() bool) error {
	if mode > WaitSolicited {
		return cq.obj.failure("wait on CQ", invalid("unknown %v", mode))
	}
	err := cq.lane().WaitUntil(ctx, verbs.WaitMode(mode), done)
	if err == nil || err == ctx.Err() {
		return err
	}
	return cq.obj.failure("wait on CQ", err)
}

// Wake makes every caller of [CQ.WaitUntil] test its condition again. Call it
// after changing a condition by other means than polling.
func (cq *CQ) Wake() { cq.lane().Wake() }
