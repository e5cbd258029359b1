package cr_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/purerdma/purerdma/cr"
)

// Both ends of a handshake. A real program takes the messages' fields from its
// queue pairs, and moves each to RTS where the comments say.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	p, err := cr.NewPoller(nil)
	check(err)
	defer p.Close()
	l, err := p.Listen(netip.MustParseAddrPort("127.0.0.1:0"))
	check(err)

	gone := make(chan error, 1)
	go func() {
		r, err := l.Next(ctx)
		check(err)
		// Connect the queue pair to r.Peer() here.
		check(r.Accept(ctx, cr.Message{
			Type: cr.RC, QPN: 17, GID: r.LocalAddr().Addr().As16(), MTU: 1024,
			PrivateData: []byte("welcome"),
		}))
		r.OnDisconnect(func(err error) {
			r.Destroy()
			gone <- err
		})
	}()

	r, err := p.Connect(ctx, l.Addr(), func(local netip.AddrPort) (cr.Message, error) {
		return cr.Message{Type: cr.RC, QPN: 16, GID: local.Addr().As16(), MTU: 1024}, nil
	})
	check(err)
	// Connect the queue pair to r.Peer() here.
	check(r.Confirm())
	fmt.Printf("QP %d says %s\n", r.Peer().QPN, r.Peer().PrivateData)

	r.Disconnect()
	fmt.Println("clean:", <-gone == nil)
	// Output:
	// QP 17 says welcome
	// clean: true
}
