package uverbs_test

import (
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/rxe"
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
		r.ok(bringUp(e.QP, want, uverbs.StateRTS))
		got := must(e.Query())
		want.Path.HopLimit = got.Path.HopLimit // the route's
		equal(r, "the attributes", fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", want))
		ud, _ := r.ud()
		equal(r, "the Q_Key", must(ud.Query()).QKey, qkey)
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
		r.ok(bringUp(e.QP, attrFor(r.self, e.Number()), uverbs.StateRTR))
		wantError(r, e.PostSend(uverbs.SendRequest{}), unix.EINVAL, "in RTR, not RTS")
	})
}

// Every state but SQE, which rxe never enters, is tried as the start of every
// move: with all that the table allows, and with each bit wrong in turn.
func TestTransitionTableAgreesWithTheKernel(t *testing.T) {
	onRoutes(t, func(r *rig) {
		for kind := range bringUpMasks {
			e, attr := r.newEnd(uverbs.QPConfig{Type: kind}), attrFor(r.self, 0xfffff0)
			for _, from := range []uverbs.QPState{0, uverbs.StateInit, uverbs.StateRTR, uverbs.StateRTS, uverbs.StateSQD, uverbs.StateError} {
				moved := true
				try := func(to uverbs.QPState, mask uverbs.QPMask, want bool) {
					if moved {
						_ = e.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState) // ends any draining
						e.moveTo(uverbs.StateReset)
						r.ok(bringUp(e.QP, attr, min(from, uverbs.StateRTS)))
						if from > uverbs.StateRTS {
							e.moveTo(from)
						}
						if from == uverbs.StateSQD {
							r.eventually("the QP has drained", func() bool { return !must(e.Draining()) })
						}
					}
					attr.State = to
					err := e.Modify(attr, mask|uverbs.AttrState)
					if moved = err == nil; moved != want {
						r.Errorf("%v from %v to %v with %v: the table says %v, the kernel %v", kind, from, to, mask, want, err)
					}
				}
				for to := range uverbs.StateError + 1 {
					required, optional, ok := uverbs.TransitionRule(kind, from, to)
					for bit := uverbs.AttrNotifyDrain; ok && bit <= uverbs.AttrDestQPN; bit <<= 1 {
						if bit&uverbs.EveryAttr&^optional != 0 {
							try(to, required^bit, false)
						}
					}
					try(to, required, ok)
					if optional != 0 {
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
			r.ok(b.Modify(uverbs.QPAttr{}, uverbs.AttrAccess))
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
		r.ok(a.PostSend(uverbs.SendRequest{ID: 1}, uverbs.SendRequest{ID: 2}))
		a.moveTo(uverbs.StateError)
		equal(r, "the id", a.expectFailure(uverbs.StatusFlushed).ID, 1)
		equal(r, "the id", a.expectFailure(uverbs.StatusFlushed).ID, 2)
		a.flush(3, 4)
		equal(r, "the id", a.expectFailure(uverbs.StatusFlushed).ID, 3)
		equal(r, "the id", a.expectFailure(uverbs.StatusFlushed).ID, 4)
	})
}

func TestDrainedQPRaisesAnEvent(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		r.ok(a.Modify(uverbs.QPAttr{State: uverbs.StateSQD, NotifyDrain: true}, uverbs.AttrState|uverbs.AttrNotifyDrain))
		e := r.event(uverbs.EventSQDrained)
		equal(r, "the event", e.String(), fmt.Sprintf("SQ_DRAINED on QP %d", a.Number()))
		equal(r, "the event's QP", e.QP, a.QP)
		a.moveTo(uverbs.StateRTS)
		a.sendTo(b, 8)

		// A send whose acknowledgement goes astray keeps the queue from draining.
		c, d := r.newEnd(uverbs.QPConfig{Type: uverbs.RC}), r.newEnd(uverbs.QPConfig{Type: uverbs.RC})
		r.ok(bringUp(c.QP, attrFor(r.self, d.Number()), uverbs.StateRTS))
		r.ok(bringUp(d.QP, attrFor(r.self, 0xfffff0), uverbs.StateRTR))
		d.receive(0, nil)
		c.post(uverbs.SendRequest{})
		d.expect(uverbs.CompletedRecv)
		c.moveTo(uverbs.StateSQD)
		wantError(r, c.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState), unix.EINVAL, "still draining")
	})
}

func TestUnusablePathsSayWhy(t *testing.T) {
	rxe.RequireGuest(t)
	onRoutes(t, func(r *rig) {
		wantError(r, errOf(r.pd.NewAH(uverbs.Path{GID: r.self.GID, GIDIndex: 200})), uverbs.ErrNoGID, "index 200")
		e := r.newEnd(uverbs.QPConfig{Type: uverbs.RC})
		err := bringUp(e.QP, attrFor(pathTo(r.dev, r.link.Addr, r.link.Addr6), 1), uverbs.StateRTR)
		wantError(r, err, unix.EINVAL, "one is IPv4 and the other IPv6", r.link.Addr.String(), r.link.Addr6.String())
	})
}
