package cr

import "github.com/purerdma/purerdma/internal/record"

// State is where a Record stands. A record never returns to a state that it has
// left. More states may be added, and their numbers imply no order.
type State uint8

// A dialer's record starts in StateConnPending and a listener's in
// StateAccepting. Both meet in StateConnected, and any state can be followed
// by StateDestroy.
const (
	StateConnPending   State = 1 + iota // dialer: the request is not yet sent
	StateRepPending                     // dialer: waiting for the reply
	StateRTUPending                     // dialer: waiting for Confirm
	StateAccepting                      // listener: waiting for the request
	StateAcceptingData                  // listener: waiting for Accept, Reject or Refuse
	StateAccepted                       // listener: waiting for the dialer's confirmation
	StateConnected                      // the handshake is complete
	StateDisconnected                   // the RC peer has gone and the socket is closed
	StateDestroy                        // marked for the poller to reap, or reaped
)

// String returns uDAPL's name for the state, such as "SCM_DESTROY".
func (s State) String() string { return record.State(s).String() }

// Stats is a snapshot of a Poller's counts. It belongs to the caller.
type Stats struct {
	// Records counts the records that are not yet reaped. A state with none
	// has no key.
	Records map[State]int
	// Reaped counts the records that the poller has dropped.
	Reaped uint64
	// HandshakesFailed counts the records that were destroyed before they
	// were connected, whatever the cause: rejections count on both sides.
	// A health check, which connects and leaves before its first byte, does not.
	HandshakesFailed uint64

	_ [0]func()
}

// Stats returns the current counts. It also works after Close.
func (p *Poller) Stats() Stats {
	counts := p.records.Stats()
	s := Stats{Records: map[State]int{}, Reaped: counts.Reaped, HandshakesFailed: counts.Failed}
	for state, n := range counts.Records {
		if n != 0 {
			s.Records[State(state)] = n
		}
	}
	return s
}
