package rc

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/uverbs"
)

// Stats holds the counts of an endpoint or a stream, or sums of them. Operations
// count when they are posted, and the library's own, such as keep-alives, do not.
// No count shows the peer's reads, atomics and writes without immediate data.
type Stats struct {
	_ [0]func()
	// BytesSent is the data of sends and writes, and BytesReceived that of messages and reads.
	BytesSent, BytesReceived uint64
	// A message is a send, or a write with immediate data. A stream's are its frames with data.
	MessagesSent, MessagesReceived uint64
	Sends, Writes, Reads, Atomics  uint64
	Errors                         ErrorCounts
}

// ErrorCounts counts errors by kind. All but Refused end a connection, so an
// endpoint has at most one of them.
type ErrorCounts struct {
	_ [0]func()
	// Refused counts the calls that were turned down for a size, a range or an access.
	Refused uint64
	// These are for [ErrPeerLost], [ErrUnreachable], [ErrAborted], [ErrTooLarge] and [ErrFraming].
	PeerLost, Unreachable, Aborted, TooLarge, Framing uint64
	// RemoteAccess is for an operation whose key, range or access the peer's device refused.
	RemoteAccess uint64
	// Other is for the rest, such as a failed device, or a Close that gave up waiting.
	Other uint64
}

type tally struct{ count, bytes uint64 }

func (t *tally) add(n uint32) {
	t.count++
	t.bytes += uint64(n)
}

// counters is guarded by the lane, but for refused.
type counters struct {
	posted        [provider.OpFetchAdd + 1]tally
	receivedBytes uint64
	frames        tally // a stream's, with data
	refused       atomic.Uint64
	lost          error // the cause once it is settled: by Close, or when the QP is destroyed
}

// uncount takes back what enter has counted of a request that is not the user's.
func (c *counters) uncount(op provider.Op, length int) {
	c.posted[op].count--
	c.posted[op].bytes -= uint64(length)
}

// refuse counts err, unless it is nil. It needs no lock.
func (e *Endpoint) refuse(err error) error {
	if err != nil {
		e.counters.refused.Add(1)
	}
	return err
}

// Stats returns the current counts. It also works after Close.
func (e *Endpoint) Stats() Stats {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if !e.ended {
		e.progress()
	}
	s, c := Stats{}, &e.counters
	s.Errors.Refused = c.refused.Load()
	if cause := e.cause(); cause != nil {
		*s.Errors.of(cause)++
	}
	send, sendImm := c.posted[provider.OpSend], c.posted[provider.OpSendImm]
	write, writeImm, read := c.posted[provider.OpWrite], c.posted[provider.OpWriteImm], c.posted[provider.OpRead]
	s.Sends, s.Writes, s.Reads = send.count+sendImm.count, write.count+writeImm.count, read.count
	s.Atomics = c.posted[provider.OpCompareSwap].count + c.posted[provider.OpFetchAdd].count
	s.MessagesSent, s.BytesSent = s.Sends+writeImm.count, send.bytes+sendImm.bytes+write.bytes+writeImm.bytes
	s.MessagesReceived, s.BytesReceived = e.q.Receives.Completed, c.receivedBytes+read.bytes
	if e.stream != nil {
		s.MessagesReceived, s.BytesReceived = c.frames.count, c.frames.bytes
	}
	return s
}

// Stats returns the current counts, in which the bytes are the stream's. It also
// works after Close.
func (c *Conn) Stats() Stats { return c.e.Stats() }

// cause returns why the connection has failed, or nil if it is up or has closed in
// good order. It first records a stream's frames.
func (e *Endpoint) cause() error {
	if e.streaming {
		e.stream.takeFrames()
	}
	switch {
	case e.counters.lost != nil:
		return e.counters.lost
	case e.failure == ErrPeerClosed && e.streaming && !e.stream.flow.FINReceived && !e.stream.flow.FINSent:
		return fmt.Errorf("%w: it left without ending the stream", ErrPeerLost)
	case e.failure == ErrPeerClosed || e.failure == net.ErrClosed:
		return nil
	}
	return e.failure
}

func (c *ErrorCounts) of(cause error) *uint64 {
	switch {
	case errors.Is(cause, ErrFraming):
		return &c.Framing
	case errors.Is(cause, ErrAborted):
		return &c.Aborted
	case errors.Is(cause, ErrPeerLost):
		return &c.PeerLost
	case errors.Is(cause, ErrUnreachable):
		return &c.Unreachable
	case errors.Is(cause, ErrTooLarge):
		return &c.TooLarge
	case errors.Is(cause, uverbs.StatusRemoteAccess):
		return &c.RemoteAccess
	}
	return &c.Other
}
