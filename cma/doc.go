// Package cma sets RDMA connections up through the kernel's rdma_cm, as
// librdmacm, uDAPL's cma and most RDMA services do. It has the shape of package
// scm and returns the same endpoints.
//
//	a, err := cma.Open("", nil)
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
// Addresses are host:port pairs, as in package net. The host is an address of
// the RDMA device's interface, and the port is rdma_cm's own: no socket is
// involved. What else differs from scm comes from rdma_cm:
//
//   - Private data travels without its length. It arrives padded with zeros to
//     the limit of its message, such as [MaxRequestData].
//   - The kernel disconnects for a process that dies just as for one that
//     closes, so an rc.Endpoint reads io.EOF after a crash or an Abort too. A
//     stream marks its own end, and does tell them apart.
//   - The MTU is that of the dialer's interface. An endpoint whose MTU is
//     smaller fails the handshake.
//   - An adapter fails once the process calls setuid or the like. Open it afterwards.
//
// An argument that is refused gives an error that wraps [os.ErrInvalid]. The types
// that are handed out by pointer come only from their constructors: their zero
// values are of no use.
//
// Neither the handshake nor RDMA traffic is encrypted or authenticated. TLS over
// a stream gives both.
package cma
