// Package ud sends unreliable datagrams over RDMA: one [Endpoint] talks to any
// number of peers, as a UDP socket does.
//
// A connection manager, package scm, cma or ucm, makes the endpoint and finds peers:
//
//	u, err := adapter.NewUD(nil)
//	...
//	defer u.Close()
//	peer, err := adapter.DialUD(ctx, u, "db1:7000", nil)
//	err = u.SendTo(ctx, request, peer.Addr)
//	n, from, err := u.RecvFrom(ctx, reply)
//
// Datagrams can be lost, duplicated and reordered, and are neither encrypted
// nor authenticated. One that arrives while all receive buffers are full is
// dropped by the device without a trace.
//
// An argument that is refused gives an error that wraps [os.ErrInvalid]. The types
// that are handed out by pointer come only from their constructors: their zero
// values are of no use.
//
// # Peers
//
// Each peer has a connection record that holds its address handle. Records come
// from handshakes, and from sending to an [Addr] that has none, so every sender
// can be replied to. They stay until the endpoint is closed, which marks them
// all SCM_DESTROY and waits for the adapter's poller to reap them.
// [Endpoint.Forget] and [Config.MaxPeers] retire records early by the same path,
// but never under a send in flight. An Addr stays good after that.
package ud
