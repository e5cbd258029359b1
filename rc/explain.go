package rc

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/uverbs"
)

// sendNote is what an error would say of a request.
type sendNote struct {
	regionClosed        *atomic.Bool // nil unless the device uses a Region
	length              uint32
	position, batchSize uint32 // from 1, or zero unless it is from Post
	op                  provider.Op
}

// failedRequest is the completion that ended a connection. A receive's note has
// only its buffer's length and Region.
type failedRequest struct {
	sendNote
	id                     uint64 // a send's
	status                 uverbs.Status
	isReceive, isKeepAlive bool
	hasWorked              bool // the peer had acknowledged or sent something
}

// recordFailure keeps whichever of e.failed and c tells the cause: the first that
// is more than a flush, or else the first send.
func (e *Endpoint) recordFailure(c *provider.Completion) {
	q, first := &e.q, e.failed
	f := failedRequest{status: uverbs.Status(c.Status), isReceive: c.ID&queue.ReceiveID != 0}
	if f.isReceive && e.member != nil {
		f.length = uint32(e.member.g.cfg.MaxMessage)
	} else if f.isReceive {
		f.length = q.Receives.Capacity(q.Receives.Completed)
		if len(e.buffers) > 0 {
			if region := e.buffers[q.Receives.Completed%uint64(len(e.buffers))].region; region != nil {
				f.regionClosed = region.closed
			}
		}
	} else {
		// A failed send has a completion, signalled or not, so those before the first succeeded.
		if !e.sendFailed {
			q.Sends.Complete(c.ID - 1)
		}
		e.sendFailed = true
		f.id, f.sendNote, f.isKeepAlive = c.ID, *q.Sends.Note(c.ID), c.ID == e.timers.keepAliveID
	}
	f.hasWorked = q.Sends.Completed+q.Receives.Completed > 0
	if first == nil || first.status == uverbs.StatusFlushed && (f.status != uverbs.StatusFlushed || first.isReceive && !f.isReceive) {
		e.failed = new(f)
	}
}

// explain returns the error for a failed request. It queries the kernel, and so
// runs without the lock, as does the rest of this file.
func (e *Endpoint) explain(f *failedRequest) error {
	// A lost link shows as a flush, as a local error or as retries that ran out.
	if e.portIsDown() {
		return fmt.Errorf("%w: %w", e.portDown(), f.status)
	}
	if f.isReceive {
		return e.explainReceive(f)
	}
	var cause error
	switch f.status {
	case uverbs.StatusRetryExceeded:
		cause = e.unreachable(f)
		if f.isKeepAlive {
			return fmt.Errorf("%w: a keep-alive to %v: %w (%w)", ErrPeerLost, e.peer.RemoteAddr, cause, f.status)
		}
	case uverbs.StatusRemoteAccess:
		cause = errors.New("the peer's device refused its key, range or access")
	case uverbs.StatusRemoteInvalidRequest, uverbs.StatusRemoteOperation:
		cause = errors.New("the peer's device could not carry it out")
		// Some devices report both with one status, and the peer's kind of device is not known.
		if f.length > 0 && (f.op == provider.OpSend || f.op == provider.OpSendImm) {
			cause = fmt.Errorf("the peer's device could not receive it, which it reports for a %w for its buffer and "+
				"for a buffer that is no longer registered; the peer's error tells which", ErrTooLarge)
		}
	default:
		cause = e.explainLocal(f)
	}
	what := fmt.Sprintf("%v of %d bytes, with %v", uverbs.Op(f.op), f.length, e.peer.RemoteAddr)
	if f.batchSize > 1 {
		what = fmt.Sprintf("operation %d of %d, %s", f.position, f.batchSize, what)
	}
	return fmt.Errorf("%s: %w (%w)", what, cause, f.status)
}

// explainLocal names a cause only if it finds one.
func (e *Endpoint) explainLocal(f *failedRequest) error {
	if f.regionClosed != nil && f.regionClosed.Load() {
		return errors.New("its Region was closed")
	}
	path := &e.peer.Path
	if _, err := e.pd.Device().GID(e.port, path.GIDIndex); errors.Is(err, uverbs.ErrNoGID) {
		return fmt.Errorf("its source address, GID index %d, was removed", path.GIDIndex)
	}
	return fmt.Errorf("it failed on this side, %s with MTU %d%s", e.describePath(), e.peer.MTU, e.pathFault(f, e.caps.Quirks))
}

// pathFault is queue.Path.Fault for a request.
func (e *Endpoint) pathFault(f *failedRequest, quirks provider.Quirks) string {
	source, err := e.pd.Device().GID(e.port, e.peer.Path.GIDIndex)
	if err != nil || source.Type != uverbs.GIDTypeRoCEv2 {
		return ""
	}
	return queue.Path{
		From: source.GID.Addr(), To: e.peer.Path.GID.Addr(), Ifindex: source.Ifindex,
		Payload: min(int(f.length), int(e.peer.MTU)), Quirks: quirks, HasWorked: f.hasWorked,
	}.Fault()
}

func (e *Endpoint) explainReceive(f *failedRequest) error {
	if f.status != uverbs.StatusFlushed && f.regionClosed != nil && f.regionClosed.Load() {
		return fmt.Errorf("a receive from %v failed: its Region was closed (%w)", e.peer.RemoteAddr, f.status)
	}
	switch f.status {
	case uverbs.StatusLocalLength, uverbs.StatusLocalOperation:
		return fmt.Errorf("%v sent a %w for the receive buffer of %d bytes (%w)", e.peer.RemoteAddr, ErrTooLarge, f.length, f.status)
	case uverbs.StatusFlushed:
		return fmt.Errorf("the QP for %v went to the error state, and no request of this side's had failed (%w)", e.peer.RemoteAddr, f.status)
	}
	return fmt.Errorf("a receive from %v failed: %w", e.peer.RemoteAddr, f.status)
}

// portIsDown asks twice. A device may flush its QPs before it marks the port as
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

func (e *Endpoint) describePath() string {
	path := &e.peer.Path
	if path.GID == (uverbs.GID{}) {
		return fmt.Sprintf("from port %d to LID %d", e.port, path.LID)
	}
	if local, err := e.pd.Device().GID(e.port, path.GIDIndex); err == nil {
		return fmt.Sprintf("from GID %v to GID %v", local.GID, path.GID)
	}
	return fmt.Sprintf("from GID index %d to GID %v", path.GIDIndex, path.GID)
}

// unreachable says what RoCE needs of a network only for a probe, which is a first, empty write.
// Before any other request, a handshake or the peer's probe may have passed the firewalls.
func (e *Endpoint) unreachable(f *failedRequest) error {
	history, fault := "has carried nothing yet", e.pathFault(f, 0) // the quirks explain local errors
	switch {
	case f.hasWorked:
		history = fmt.Sprintf("had worked; its MTU is %d, and AckTimeout %v", e.peer.MTU, e.cfg.AckTimeout)
	case fault == "" && e.peer.Path.LID == 0 && f.op == provider.OpWrite && f.length == 0 && !f.isKeepAlive:
		history += "; RoCE needs UDP port 4791 to be open in every firewall on it"
	}
	return fmt.Errorf("%w %s, which %s%s", ErrUnreachable, e.describePath(), history, fault)
}
