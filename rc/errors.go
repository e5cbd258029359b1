package rc

import (
	"errors"
	"fmt"
	"os"
)

var (
	// ErrTooLarge means that a message exceeds [Config.MaxMessage], here or at
	// the peer.
	ErrTooLarge = errors.New("message too large")
	// ErrPeerClosed means that the peer closed the connection in good order.
	// Recv and Read say io.EOF instead.
	ErrPeerClosed = errors.New("peer closed the connection")
	// ErrPeerLost means that the peer crashed, gave the connection up after a
	// failure, or can no longer be reached by the connection manager. Package
	// cma cannot tell the first two from a close, and says ErrPeerClosed.
	ErrPeerLost = errors.New("peer lost")
	// ErrUnreachable means that RDMA packets to the peer go unanswered.
	ErrUnreachable = errors.New("no answer on the RDMA path")
	// ErrAborted means that an operation that could not be recalled was
	// cancelled, which broke the connection, or that [Endpoint.Abort] was called.
	ErrAborted = errors.New("connection aborted")
	// ErrOverrun means that a member of a [Group] had more unread messages than
	// [GroupConfig.MaxUnread] allows. They can still be received.
	ErrOverrun = errors.New("too many unread messages")
	// ErrRange means that an offset or length lies outside a Buffer or Remote.
	ErrRange = errors.New("out of range")
	// ErrFraming means that the peer of a Conn does not keep to its framing.
	ErrFraming = errors.New("peer does not follow the stream's framing")
)

var errStreaming = fmt.Errorf("the endpoint carries a stream: %w", os.ErrInvalid)

// opError names the call that failed.
func opError(call string, err error) error {
	if err == nil {
		return nil
	}
	return wrapError(call, err)
}

// wrapError is apart so that opError is inlined.
//
//go:noinline
func wrapError(call string, err error) error { return fmt.Errorf("rc: %s: %w", call, err) }
