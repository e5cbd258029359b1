package ucm_test

import (
	"context"
	"fmt"
	"log"

	"github.com/purerdma/purerdma/ucm"
)

// A server that takes one connection and echoes one message, and its client.
func Example() {
	ctx := context.Background()
	a, err := ucm.Open("", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close() // and with it the listener and the endpoints

	l, err := a.Listen("localhost:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		req, err := l.Next(ctx)
		if err != nil {
			log.Fatal(err)
		}
		ep, err := req.Accept(ctx, append([]byte("hello, "), req.PrivateData()...), nil)
		if err != nil {
			log.Fatal(err)
		}
		buf := make([]byte, 4096)
		n, err := ep.Recv(ctx, buf)
		if err == nil {
			err = ep.Send(ctx, buf[:n])
		}
		if err != nil {
			log.Fatal(err)
		}
	}()

	ep, err := a.Dial(ctx, l.Addr().String(), []byte("client"), nil)
	if err != nil {
		log.Fatal(err)
	}
	if err := ep.Send(ctx, []byte("ping")); err != nil {
		log.Fatal(err)
	}
	buf := make([]byte, 4096)
	n, err := ep.Recv(ctx, buf)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s: %s\n", ep.PrivateData(), buf[:n])
}

// A listener's address is the literal form, which needs no look-up. A uDAPL program
// is given its parts.
func ExampleListener_Addr() {
	a, err := ucm.Open("", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	l, err := a.Listen(":7000")
	if err != nil {
		log.Fatal(err)
	}
	addr := l.Addr().(ucm.Addr)
	fmt.Println(addr) // as in 192.0.2.1:7000/34
	fmt.Println(addr.GID(), addr.Port(), addr.QPN(), addr.LID())
}
