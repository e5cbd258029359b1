package record

import "fmt"

// State is where a Record stands. A record only moves to higher states. The
// numbers are those of cr.State.
type State uint8

// A dialer's record starts in ConnPending, and a listener's in Accepting or
// AcceptingData.
const (
	ConnPending   State = 1 + iota // dialer: the request is not yet sent
	RepPending                     // dialer: waiting for the reply
	RTUPending                     // dialer: has the reply, and has not confirmed it
	Accepting                      // listener: waiting for the request
	AcceptingData                  // listener: has the request, and has not answered it
	Accepted                       // listener: waiting for the dialer's confirmation
	Connected                      // the handshake is complete
	Disconnected                   // the RC peer has gone
	Destroy                        // marked for the poller to reap, or reaped
)

var stateNames = [...]string{
	ConnPending:   "SCM_CONN_PENDING",
	RepPending:    "SCM_REP_PENDING",
	RTUPending:    "SCM_RTU_PENDING",
	Accepting:     "SCM_ACCEPTING",
	AcceptingData: "SCM_ACCEPTING_DATA",
	Accepted:      "SCM_ACCEPTED",
	Connected:     "SCM_CONNECTED",
	Disconnected:  "SCM_DISCONNECTED",
	Destroy:       "SCM_DESTROY",
}

// String returns uDAPL's name for the state.
func (s State) String() string {
	if s < ConnPending || s > Destroy {
		return fmt.Sprintf("State(%d)", uint8(s))
	}
	return stateNames[s]
}

var awaited = [Destroy + 1]string{
	ConnPending:   "no connection to the peer's host",
	RepPending:    "no reply",
	RTUPending:    "the reply was not confirmed",
	Accepting:     "no request",
	AcceptingData: "the request was not answered",
	Accepted:      "no confirmation from the dialer",
}

// Awaited says what has not happened if a handshake ends in this state.
func (s State) Awaited() string { return awaited[s] }
