// Package ucm is the datagram connection manager: it sets RDMA connections up by
// messages between one UD queue pair in each adapter, the same on the wire as
// those of uDAPL's ucm. A connection needs no socket and no rdma_cm.
//
//	a, err := ucm.Open("", nil)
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
// It has every call of package scm. A dialer gives an address in one of two forms:
//
//   - host:port. One query to that UDP port finds the listener's handshake QP, and
//     the answer is cached.
//   - GID:port/QPN/LID in decimal, as in "192.0.2.1:7000/34" or
//     "[fe80::2:c903:1:5]:7000/34/513". This literal form is what [Listener.Addr]
//     prints. It needs no look-up, so it reaches uDAPL, and needs no IP network on
//     InfiniBand. The LID may be left out on RoCE.
//
// An argument that is refused gives an error that wraps [os.ErrInvalid]. The types
// that are handed out by pointer come only from their constructors: their zero
// values are of no use.
//
// Neither the handshake nor RDMA traffic is encrypted or authenticated. TLS over
// a stream gives both.
package ucm
