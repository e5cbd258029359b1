// Package uverbs is an RDMA verbs client that talks to /dev/infiniband/uverbsN
// itself, without cgo or rdma-core. It is the level of libibverbs; packages scm
// and cma make connections on top of it.
//
//	dev, err := uverbs.Open("", nil)
//	...
//	defer dev.Close()
//	pd, err := dev.NewPD()
//	cq, err := dev.NewCQ(64)
//	qp, err := pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: cq, RecvCQ: cq})
//
// # Lifetimes
//
// Every method is safe for concurrent use, also with Close. Close is
// idempotent, and later calls fail with an error that wraps [net.ErrClosed].
// An object that others still depend on refuses to close with EBUSY and stays
// usable. [Device.Close] alone closes everything that it owns.
//
// The types that are handed out by pointer come only from their constructors:
// their zero values are of no use. An argument that is refused before it reaches
// the kernel gives an error that wraps both [os.ErrInvalid] and EINVAL.
//
// # Buffers
//
// Memory named in a work request belongs to the device until that request, or
// a later one on the same queue, has completed, or until the QP is closed.
// Inline data and the requests themselves are copied by the post.
package uverbs
