package selftest

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// verbStep is a check that runs on a new pair of each of its transports.
type verbStep struct {
	name       string
	transports []uverbs.QPType
	run        func(*pair) error
	options
}

// options changes the pair that a step gets.
type options struct {
	srq         bool          // both QPs take their receives from one SRQ
	fewRetries  bool          // a request that is not acknowledged fails soon
	noRNRRetry  bool          // a request that finds no receive fails
	wrapTime    time.Duration // a device that needs longer does not run wrapCounters
	requirement func(uverbs.DeviceAttr) error
}

var (
	all       = []uverbs.QPType{uverbs.RC, uverbs.UC, uverbs.UD}
	connected = []uverbs.QPType{uverbs.RC, uverbs.UC}
	rcAndUD   = []uverbs.QPType{uverbs.RC, uverbs.UD}
	rcOnly    = []uverbs.QPType{uverbs.RC}
)

var verbSteps = []verbStep{
	{"send", all, everySize(message{op: uverbs.OpSend}), options{}},
	{"send with immediate", all, everySize(message{op: uverbs.OpSendImm}), options{}},
	{"send, gathered and scattered", all, everySize(message{op: uverbs.OpSend, split: true}), options{}},
	{"send, inline across the ring's end", all, everyInlineSize(uverbs.OpSend), options{}},
	{"write", connected, everySize(message{op: uverbs.OpWrite}), options{}},
	{"write with immediate", connected, everySize(message{op: uverbs.OpWriteImm}), options{}},
	{"write, gathered", connected, everySize(message{op: uverbs.OpWrite, split: true}), options{}},
	{"write, inline across the ring's end", connected, everyInlineSize(uverbs.OpWriteImm), options{}},
	{"read", rcOnly, everySize(message{op: uverbs.OpRead}), options{}},
	{"read, scattered", rcOnly, everySize(message{op: uverbs.OpRead, split: true}), options{}},
	{"fence after a read", rcOnly, fence, options{}},
	{"fetch-and-add", rcOnly, fetchAdd, options{requirement: atomics}},
	{"compare-and-swap", rcOnly, compareSwap, options{requirement: atomics}},
	{"type 1 window", connected, rebindWindow, options{requirement: type1Windows}},
	{"type 2 window, local invalidate", connected, invalidateLocally, options{requirement: type2Windows}},
	{"type 2 window, send with invalidate", rcOnly, invalidateRemotely, options{requirement: type2Windows}},
	{"shared receive queue", rcAndUD, shareReceives, options{srq: true, requirement: sharedQueues}},
	{"CQ resize", rcOnly, resize, options{}},
	{"completion events", all, wakeBy(uverbs.WaitSleep, 0), options{}},
	{"solicited events", all, wakeBy(uverbs.WaitSolicited, uverbs.SendSolicited), options{}},
	{"async event at the SRQ's limit", rcOnly, srqLimit, options{srq: true, requirement: sharedQueues}},
	{"retry until the receiver is ready", rcOnly, lateReceive, options{}},
	{"error: receiver not ready", rcOnly, noReceive, options{noRNRRetry: true}},
	{"error: no acknowledgement", rcOnly, noAcknowledgement, options{fewRetries: true}},
	{"error: remote access", rcOnly, forbiddenWrite, options{}},
	{"error: local key", rcOnly, wrongLocalKey, options{}},
	{"error: receive too short", rcOnly, shortReceive, options{}},
	{"error: flush", all, flush, options{}},
	{"wrap of the 16-bit counters", rcOnly, wrapCounters, options{}},
}

// verbGroups returns the steps for port, in a group for each transport. Each step
// opens the device anew, so that one failure does not cause the next.
func verbGroups(port Port, wrapTime time.Duration) (groups []group) {
	for _, transport := range all {
		var steps group
		for _, s := range verbSteps {
			if slices.Contains(s.transports, transport) {
				s.wrapTime = wrapTime
				run := func(ctx context.Context) error { return s.runOn(ctx, port, transport) }
				steps = append(steps, step{transport.String() + " " + s.name, run})
			}
		}
		groups = append(groups, steps)
	}
	return groups
}

func (s verbStep) runOn(ctx context.Context, port Port, transport uverbs.QPType) (err error) {
	dev, err := uverbs.Open(port.Device, nil)
	if err != nil {
		return err
	}
	p := &pair{ctx: ctx, wrapTime: s.wrapTime}
	defer func() {
		closeErr := errors.Join(p.close(), dev.Close())
		if errors.Is(err, errors.ErrUnsupported) {
			err = cmp.Or(closeErr, err) // joined, a failure of Close would count as a lack
		} else {
			err = errors.Join(err, closeErr)
		}
	}()
	if s.requirement != nil {
		if err := s.requirement(dev.Attr()); err != nil {
			return err
		}
	}
	if err := p.build(dev, port, transport, s.options); err != nil {
		return err
	}
	if err := s.run(p); err != nil {
		return err
	}
	return errors.Join(p.local.checkIdle(), p.remote.checkIdle())
}

// The kernel's IB_UVERBS_DEVICE_MEM_WINDOW, and its _TYPE_2A and _TYPE_2B.
const (
	capWindows      uverbs.DeviceCaps = 1 << 17
	capType2Windows uverbs.DeviceCaps = 1<<23 | 1<<24
)

func atomics(a uverbs.DeviceAttr) error { return reported(a.Atomics, "atomics") }

func sharedQueues(a uverbs.DeviceAttr) error { return reported(a.MaxSRQ > 0, "shared receive queues") }

func type1Windows(a uverbs.DeviceAttr) error {
	return reported(a.MaxMW > 0 && a.Caps&capWindows != 0, "memory windows")
}

func type2Windows(a uverbs.DeviceAttr) error {
	return reported(a.MaxMW > 0 && a.Caps&capType2Windows != 0, "type 2 memory windows")
}

func reported(present bool, feature string) error {
	if !present {
		return lack("the device reports no " + feature)
	}
	return nil
}
