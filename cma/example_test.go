package cma_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/purerdma/purerdma/cma"
)

func Example() {
	ctx := context.Background()
	a, err := cma.OpenFor(ctx, "db1:7000", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()

	ep, err := a.Dial(ctx, "db1:7000", []byte("v1"), nil)
	if err != nil {
		log.Print(err)
		return
	}
	defer ep.Close()
	if err := ep.Send(ctx, []byte("hello")); err != nil {
		log.Print(err)
	}
}

func ExampleAdapter_Listen() {
	ctx := context.Background()
	a, err := cma.Open("", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	l, err := a.Listen(":7000")
	if err != nil {
		log.Print(err)
		return
	}
	for {
		req, err := l.Next(ctx)
		if err != nil {
			return
		}
		// Private data arrives padded with zeros.
		if req.IsUD() || string(bytes.TrimRight(req.PrivateData(), "\x00")) != "v1" {
			_ = req.Reject([]byte("unknown version"))
			continue
		}
		go func() {
			ep, err := req.Accept(ctx, nil, nil)
			if err != nil {
				return
			}
			defer ep.Close()
			message := make([]byte, 4096)
			if n, err := ep.Recv(ctx, message); err == nil {
				fmt.Printf("%v says %s\n", ep.RemoteAddr(), message[:n])
			}
		}()
	}
}
