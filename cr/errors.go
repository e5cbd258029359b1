package cr

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
)

var (
	// ErrNoReply means that the listener closed or reset the connection
	// before it had answered the request.
	ErrNoReply = errors.New("peer closed the connection before it replied")

	// ErrProtocol means that the peer sent bytes that the handshake does not
	// allow at that point.
	ErrProtocol = errors.New("peer does not follow uDAPL's scm protocol")
)

var (
	errPeerCrashed  = errors.New("peer went away without disconnecting")
	errEvicted      = errors.New("peer sent no request and its place was needed")
	errPollerClosed = fmt.Errorf("poller was closed: %w", net.ErrClosed)
)

// RejectError is a listener's refusal of a request. It belongs to the caller
// that receives it.
type RejectError struct {
	// PrivateData is what the listener sent with its refusal.
	PrivateData []byte
	// ByManager is set when the peer's connection manager refused, and not
	// its application.
	ByManager bool
	// Reason is an explanation from a connection manager that carries one.
	// This package leaves it empty.
	Reason string

	_ [0]func()
}

// Error says who refused, and quotes the private data without trailing zeros.
func (e *RejectError) Error() string {
	s := "rejected by the peer"
	if e.ByManager {
		s += "'s connection manager"
	}
	if e.Reason != "" {
		s += ": " + e.Reason
	}
	if data := bytes.TrimRight(e.PrivateData, "\x00"); len(data) > 0 {
		s += fmt.Sprintf(" (private data %q)", data)
	}
	return s
}

func protocolErrorf(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrProtocol, fmt.Errorf(format, args...))
}

func handshakeError(remote netip.AddrPort, cause error) error {
	return fmt.Errorf("cr: handshake with %v: %w", remote, cause)
}
