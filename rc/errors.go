package rc

import (
	"errors"
	"fmt"

	"github.com/purerdma/purerdma/uverbs"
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
	// ErrRange means that an offset or length lies outside a Buffer or Remote.
	ErrRange = errors.New("out of range")
	// ErrFraming means that the peer of a Conn does not keep to its framing.
	ErrFraming = errors.New("peer does not follow the stream's framing")
)

// opError names the call that failed.
func opError(call string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("rc: %s: %w", call, err)
}

// explain turns a failed completion into the connection's cause of death.
func (e *Endpoint) explain(c *uverbs.Completion) error {
	// A lost link shows as a flush on one kernel and a local error on another.
	if e.portIsDown() {
		return fmt.Errorf("%w: %w", e.portDown(), c.Status)
	}
	if c.ID&recvID != 0 {
		return e.explainRecv(c)
	}
	slot := e.sq.slot(c.ID)
	isSend := slot.op == uverbs.OpSend || slot.op == uverbs.OpSendImm
	var cause error
	switch c.Status {
	case uverbs.StatusRetryExceeded:
		cause = e.unreachable()
	case uverbs.StatusRemoteAccess:
		cause = errors.New("the peer refused it: its handle is revoked, or does not cover this range or access")
	case uverbs.StatusRemoteInvalidRequest, uverbs.StatusRemoteOperation:
		if cause = errors.New("the peer could not carry it out"); isSend {
			cause = fmt.Errorf("%w for the peer's receive buffer", ErrTooLarge)
		}
	case uverbs.StatusFlushed, uverbs.StatusLocalOperation, uverbs.StatusLocalProtection:
		cause = errors.New("it could not be sent: its Region was closed, the route is gone, or a request of the peer's was refused here")
		if slot.op == uverbs.OpWrite && slot.length == 0 { // the probe, which has no Region
			cause = fmt.Errorf("the device has no route to GID %v, as when a software device was added "+
				"in a container's network namespace and not in the host's", e.peer.Path.GID)
		}
	default:
		cause = errors.New("it failed")
	}
	return fmt.Errorf("%v of %d bytes: %w (%w)", slot.op, slot.length, cause, c.Status)
}

func (e *Endpoint) explainRecv(c *uverbs.Completion) error {
	switch c.Status {
	case uverbs.StatusLocalLength, uverbs.StatusLocalOperation:
		return fmt.Errorf("the peer sent a %w for the receive buffer of %d bytes (%w)",
			ErrTooLarge, e.rq.slot(c.ID &^ recvID).sge[0].Length, c.Status)
	case uverbs.StatusFlushed:
		return fmt.Errorf("the queue pair failed, as it does when it refuses a request of the peer's "+
			"for a bad key, range or access (%w)", c.Status)
	}
	return fmt.Errorf("a receive failed: %w", c.Status)
}

// portIsDown asks twice. Linux 6.12 flushes the QPs before it marks the port as
// down, and a query in between waits for the change but reports the old state.
func (e *Endpoint) portIsDown() bool {
	for range 2 {
		if attr, err := e.pd.Device().Port(e.port); err == nil && attr.State != uverbs.PortActive {
			return true
		}
	}
	return false
}

func (e *Endpoint) portDown() error {
	return fmt.Errorf("%w (port %d of %s)", uverbs.ErrPortDown, e.port, e.pd.Device().Name())
}

func (e *Endpoint) unreachable() error {
	path := e.peer.Path
	from := fmt.Sprintf("GID index %d", path.GIDIndex)
	if local, err := e.pd.Device().GID(e.port, path.GIDIndex); err == nil {
		from = fmt.Sprintf("GID %v", local.GID)
	}
	return fmt.Errorf("%w from %s to GID %v: a firewall may be blocking RoCE (UDP port 4791), "+
		"or the peer is gone", ErrUnreachable, from, path.GID)
}
