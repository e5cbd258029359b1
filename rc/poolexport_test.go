package rc

import (
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// The bounds of a pool.
const (
	WarmAfter, MaxIdleCQs, MaxIdleBytes, MaxSlabSize = warmAfter, maxIdleCQs, maxIdleBytes, maxSlabSize
)

// WarmPool starts a run on pd that the clock does not end.
func WarmPool(pd *uverbs.PD) {
	p := poolOf(pd)
	p.mu.Lock()
	p.runGap, p.portLifetime = time.Hour, time.Hour
	p.mu.Unlock()
	for range warmAfter {
		p.count(time.Now())
	}
}

// LetPoolExpire gives pd's warm pool back to the clock.
func LetPoolExpire(pd *uverbs.PD) {
	p := poolOf(pd)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.runGap = runGap
	p.timer.Reset(0)
}

// AwaitSpare returns when pd's pool is making no endpoint.
func AwaitSpare(pd *uverbs.PD) { poolOf(pd).awaitSpare() }

// Buffers returns all the registered memory of an endpoint.
func (e *Endpoint) Buffers() []byte { return e.piece.memory().Bytes }

// CQ returns the endpoint's completion queue.
func (e *Endpoint) CQ() *uverbs.CQ { return e.cq }
