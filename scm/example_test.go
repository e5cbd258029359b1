package scm_test

import (
	"context"
	"fmt"
	"log"

	"github.com/purerdma/purerdma/scm"
)

// A server that takes one connection and echoes one message, and its client.
func Example() {
	ctx := context.Background()
	a, err := scm.Open("", nil)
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
