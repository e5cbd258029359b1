// Package rc is a reliable connection over RDMA: messages, one-sided reads,
// writes and atomics on an [Endpoint], and a byte stream on a [Conn].
//
// A connection manager, package scm, cma or ucm, makes the endpoints:
//
//	ep, err := adapter.Dial(ctx, "db1:7000", nil, nil)
//	...
//	defer ep.Close()
//	err = ep.Send(ctx, request)
//	n, err := ep.Recv(ctx, reply)
//
// A [Group] holds thousands of endpoints on one queue, for one goroutine to serve.
// [Prepare] serves those who run a handshake of their own. RDMA traffic is
// neither encrypted nor authenticated; TLS over a Conn gives both.
//
// An argument that is refused gives an error that wraps [os.ErrInvalid]. The types
// that are handed out by pointer come only from their constructors: their zero
// values are of no use.
//
// # Ordering
//
// Operations start in the order in which they are posted, which for calls from
// different goroutines is the order in which they get room in the queue, and
// they complete in that order. A send, or a write with immediate data, reaches
// the peer's Recv only after all earlier writes are in its memory. A read sees
// all earlier writes. But a write that is posted while an earlier read or atomic
// is still in flight may take effect first: wait for the read, or use
// [Op.Fenced]. The bytes of one write land in no promised order.
//
// # Buffers
//
// When a call returns, the device no longer touches the buffer that it was
// given. Send and Recv copy, so cancelling them is harmless. An operation on a
// [Buffer], and an atomic, cannot be recalled once it is posted: cancelling it
// then breaks the connection before the call returns. Only [Endpoint.Post],
// [Endpoint.TryPost] and [Endpoint.PostRecv] keep buffers after they return. To be able
// to give an operation up and keep the connection, post it: its [Ticket] tells when
// the buffer is free.
//
// # Failure
//
// A call that is refused before anything is posted leaves the connection as it
// was: so it is with [ErrRange], [os.ErrInvalid], [io.ErrShortBuffer] and this
// side's [ErrTooLarge].
//
// An operation that fails after it was posted ends the connection. Every call,
// then and later, gets the first cause, in which errors.As finds a
// [uverbs.Status] if the device reported it. Messages that had arrived are still
// delivered first.
package rc
