package uverbs

import (
	"errors"
	"time"

	"github.com/purerdma/purerdma/internal/abi"
)

// Sleepers counts the goroutines that are parked on the CQ.
func (cq *CQ) Sleepers() int { return cq.lane().Sleepers() }

// TransitionRule is the table that explains a refused transition.
var TransitionRule = transitionRule

// EveryAttr holds every bit of a QPMask.
const EveryAttr = everyAttr

// Conn returns the device's command channel.
func (d *Device) Conn() *abi.Conn { return d.conn }

// Draining tells whether a QP in SQD still has sends to finish.
func (qp *QP) Draining() (bool, error) {
	state, err := qp.obj.dev.conn.QueryQP(qp.obj.handle, uint32(AttrState))
	return state.SQDraining != 0, err
}

// BreakEventReaders makes the reads of both event files fail.
func (d *Device) BreakEventReaders() error {
	return errors.Join(d.async.file.SetReadDeadline(time.Unix(1, 0)), d.completions.file.SetReadDeadline(time.Unix(1, 0)))
}

// SysfsCounters reads a directory of counters.
var SysfsCounters = sysfsCounters
