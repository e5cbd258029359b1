package uverbs

import "strings"

// checkTransition says what is wrong with a change, by the InfiniBand state
// machine as the kernel has it.
func checkTransition(kind QPType, from, to QPState, mask QPMask) error {
	required, optional, ok := transitionRule(kind, from, to)
	if !ok {
		return invalid("a QP cannot go from %v to %v", from, to)
	}
	var faults []string
	if missing := required &^ mask; missing != 0 {
		faults = append(faults, "needs "+missing.String())
	}
	if illegal := mask &^ (required | optional | AttrState); illegal != 0 {
		faults = append(faults, "does not take "+illegal.String())
	}
	if faults == nil {
		return nil
	}
	return invalid("%v from %v to %v %s", kind, from, to, strings.Join(faults, " and "))
}

func transitionRule(kind QPType, from, to QPState) (required, optional QPMask, ok bool) {
	only := func(t QPType, m QPMask) QPMask {
		if kind == t {
			return m
		}
		return 0
	}
	connected := func(m QPMask) QPMask { return only(RC, m) | only(UC, m) }
	guard := only(UD, AttrQKey) | connected(AttrAccess)
	const (
		responder = AttrReadsIn | AttrRNRTimer
		requester = AttrReadsOut | AttrTimeout | AttrRetries | AttrRNRRetries
	)

	type move struct{ from, to QPState }
	switch (move{from, to}) {
	case move{StateReset, StateInit}:
		return AttrPKeyIndex | AttrPort | guard, 0, true
	case move{StateInit, StateInit}:
		return 0, AttrPKeyIndex | AttrPort | guard, true
	case move{StateInit, StateRTR}:
		return connected(AttrPath|AttrMTU|AttrDestQPN|AttrRecvPSN) | only(RC, responder), AttrPKeyIndex | guard, true
	case move{StateRTR, StateRTS}:
		return AttrSendPSN | only(RC, requester), guard | only(RC, AttrRNRTimer), true
	case move{StateRTS, StateRTS}, move{StateSQD, StateRTS}:
		return 0, guard | only(RC, AttrRNRTimer), true
	case move{StateRTS, StateSQD}:
		return 0, AttrNotifyDrain, true
	case move{StateSQD, StateSQD}:
		// The kernel adds the port to a new path, and UC does not take that.
		return 0, AttrPKeyIndex | guard | only(RC, AttrPath|AttrPort|responder|requester), true
	case move{StateSQE, StateRTS}:
		return 0, guard &^ only(RC, guard), true
	}
	return 0, 0, to == StateReset || to == StateError && from != StateReset
}
