// Package scm is the socket connection manager: it sets RDMA connections up by
// a short exchange over TCP, the same on the wire as that of uDAPL's scm.
//
//	a, err := scm.Open("", nil)
//	...
//	defer a.Close()
//
//	// One side:
//	l, err := a.Listen(":7000")
//	req, err := l.Next(ctx)
//	ep, err := req.Accept(ctx, nil, nil)
//
//	// The other:
//	ep, err := a.Dial(ctx, "db1:7000", nil, nil)
//
// Addresses are TCP host:port pairs, as in package net. [Adapter.DialStream]
// and [Adapter.ListenStream] give a net.Conn and a net.Listener, and
// [Adapter.NewUD] an endpoint for datagrams.
//
// An argument that is refused gives an error that wraps [os.ErrInvalid]. The types
// that are handed out by pointer come only from their constructors: their zero
// values are of no use.
//
// Neither the handshake nor RDMA traffic is encrypted or authenticated. TLS over
// a stream gives both.
package scm
