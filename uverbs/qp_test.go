package uverbs_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

func TestQueryReturnsWhatWasSet(t *testing.T) {
	onRoutes(t, func(r *rig) {
		e := r.newEnd(uverbs.QPConfig{Type: uverbs.RC})
		want := uverbs.QPAttr{
			State: uverbs.StateRTS, Access: uverbs.AccessRemoteRead, Port: 1, Path: r.self, MTU: 512, DestQPN: 0xabcdef,
			SendPSN: 0x123456, RecvPSN: 0x654321, ReadsOut: 2, ReadsIn: 8, Timeout: 17, Retries: 5, RNRRetries: 3, RNRTimer: 9,
		}
		want.Path.Port, want.Path.TrafficClass, want.Path.FlowLabel = 1, 0x28, 0x54321
		require.NoError(r, bringUp(e.QP, want, uverbs.StateRTS))
		got := must(e.Query())
		want.Path.HopLimit = got.Path.HopLimit // the route's
		assert.Equal(r, fmt.Sprintf("%+v", want), fmt.Sprintf("%+v", got), "the attributes")
		ud, _ := r.ud()
		assert.EqualValues(r, qkey, must(ud.Query()).QKey, "the Q_Key")
	})
}

func TestRefusedChangesSayWhy(t *testing.T) {
	onRoutes(t, func(r *rig) {
		e := r.newEnd(uverbs.QPConfig{Type: uverbs.RC})
		wantError(r, e.PostRecv(uverbs.RecvRequest{}), unix.EINVAL, "RESET")
		wantError(r, e.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState), unix.EINVAL, "cannot go from RESET to RTS")
		wantError(r, e.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrSendPSN),
			unix.EINVAL, "RC from RESET to INIT needs AttrAccess|AttrPKeyIndex and does not take AttrSendPSN")
		wantError(r, e.Modify(uverbs.QPAttr{}, 1<<1), unix.EINVAL, "unknown mask bits 0x2")
		wantError(r, e.Modify(uverbs.QPAttr{MTU: 1500}, uverbs.AttrMTU), unix.EINVAL, "MTU 1500")
		wantError(r, e.Modify(uverbs.QPAttr{Retries: 8}, uverbs.AttrRetries), unix.EINVAL, "AttrRetries 8")
		wantError(r, e.Modify(uverbs.QPAttr{SendPSN: 1 << 24}, uverbs.AttrSendPSN), unix.EINVAL, "AttrSendPSN")
		require.NoError(r, bringUp(e.QP, attrFor(r.self, e.Number()), uverbs.StateRTR))
		wantError(r, e.PostSend(uverbs.SendRequest{}), unix.EINVAL, "in RTR, not RTS")
	})
}

// Every state but SQE, which rxe never enters, and on mlx5 SQD, which it refuses, is tried as the start of every
// move: with all that the table allows, and with each bit wrong in turn.
func TestTransitionTableAgreesWithTheKernel(t *testing.T) {
	onRoutes(t, func(r *rig) {
		for kind := range bringUpMasks {
			e, attr := r.newEnd(uverbs.QPConfig{Type: kind}), attrFor(r.self, 0xfffff0)
			for _, from := range []uverbs.QPState{0, uverbs.StateInit, uverbs.StateRTR, uverbs.StateRTS, uverbs.StateSQD, uverbs.StateError} {
				if from == uverbs.StateSQD && device.OnModel() {
					continue
				}
				moved := true
				try := func(to uverbs.QPState, mask uverbs.QPMask, want bool) {
					if moved {
						_ = e.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState) // ends any draining
						e.moveTo(uverbs.StateReset)
						require.NoError(r, bringUp(e.QP, attr, min(from, uverbs.StateRTS)))
						if from > uverbs.StateRTS {
							e.moveTo(from)
						}
						if from == uverbs.StateSQD {
							r.eventually("the QP has drained", func() bool { return !must(e.Draining()) })
						}
					}
					attr.State = to
					err := e.Modify(attr, mask|uverbs.AttrState)
					moved = err == nil
					assert.Equal(r, want, moved, "%v from %v to %v with %v: %v", kind, from, to, mask, err)
				}
				for to := range uverbs.StateError + 1 {
					required, optional, ok := uverbs.TransitionRule(kind, from, to)
					ok = ok && (to != uverbs.StateSQD || !device.OnModel())
					for bit := uverbs.AttrNotifyDrain; ok && bit <= uverbs.AttrDestQPN; bit <<= 1 {
						if bit&uverbs.EveryAttr&^optional != 0 {
							try(to, required^bit, false)
						}
					}
					try(to, required, ok)
					if ok && optional != 0 {
						try(to, required|optional, true)
					}
				}
			}
		}
	})
}

func TestResetQPRunsNoneOfItsOldRequests(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		a.sendTo(b, 8) // so that the rings are not at their start
		for queued := range 4 {
			a.deliver(b, 0)
			a.receive(99, nil)
			for range queued {
				a.post(uverbs.SendRequest{ID: 99, Inline: []byte("stale")}) // b has no receive
			}
			r.reconnect(a, b)
			// An emptied slot reads as a write of no bytes, which must not pass unseen.
			require.NoError(r, b.Modify(uverbs.QPAttr{}, uverbs.AttrAccess))
			a.sendTo(b, 8)
			b.sendTo(a, 8)
			a.expectNothing()
			b.expectNothing()
		}
	})
}

func TestErrorStateFlushesInOrder(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, _ := r.rc()
		require.NoError(r, a.PostSend(uverbs.SendRequest{ID: 1}, uverbs.SendRequest{ID: 2}))
		a.moveTo(uverbs.StateError)
		assert.EqualValues(r, 1, a.expectFailure(uverbs.StatusFlushed).ID, "the id")
		assert.EqualValues(r, 2, a.expectFailure(uverbs.StatusFlushed).ID, "the id")
		a.flush(3, 4)
		assert.EqualValues(r, 3, a.expectFailure(uverbs.StatusFlushed).ID, "the id")
		assert.EqualValues(r, 4, a.expectFailure(uverbs.StatusFlushed).ID, "the id")
	})
}

func TestDrainedQPRaisesAnEvent(t *testing.T) {
	device.OnlyRXE(t, "mlx5_ib refuses the move to SQD")
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		require.NoError(r, a.Modify(uverbs.QPAttr{State: uverbs.StateSQD, NotifyDrain: true}, uverbs.AttrState|uverbs.AttrNotifyDrain))
		e := r.event(uverbs.EventSQDrained)
		assert.Equal(r, fmt.Sprintf("SQ_DRAINED on QP %d", a.Number()), e.String(), "the event")
		assert.Same(r, a.QP, e.QP, "the event's QP")
		a.moveTo(uverbs.StateRTS)
		a.sendTo(b, 8)

		// A send whose acknowledgement goes astray keeps the queue from draining.
		c, d := r.newEnd(uverbs.QPConfig{Type: uverbs.RC}), r.newEnd(uverbs.QPConfig{Type: uverbs.RC})
		require.NoError(r, bringUp(c.QP, attrFor(r.self, d.Number()), uverbs.StateRTS))
		require.NoError(r, bringUp(d.QP, attrFor(r.self, 0xfffff0), uverbs.StateRTR))
		d.receive(0, nil)
		c.post(uverbs.SendRequest{})
		d.expect(uverbs.CompletedRecv)
		c.moveTo(uverbs.StateSQD)
		wantError(r, c.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState), unix.EINVAL, "still draining")
	})
}

func TestUnusablePathsSayWhy(t *testing.T) {
	device.RequireIsolated(t)
	onRoutes(t, func(r *rig) {
		wantError(r, errOf(r.pd.NewAH(uverbs.Path{GID: r.self.GID, GIDIndex: 200})), uverbs.ErrNoGID, "index 200")
		e := r.newEnd(uverbs.QPConfig{Type: uverbs.RC})
		err := bringUp(e.QP, attrFor(pathTo(r.dev, r.link.Addr, r.link.Addr6), 1), uverbs.StateRTR)
		wantError(r, err, unix.EINVAL, "one is IPv4 and the other IPv6", r.link.Addr.String(), r.link.Addr6.String())
	})
}
