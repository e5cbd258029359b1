package manager_test

import (
	"context"
	"fmt"
	"log"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/ucm"
)

// greet connects an adapter to itself, under any manager.
func greet(ctx context.Context, a manager.Adapter) {
	defer a.Close() // and with it the listener and the endpoints
	l, err := a.Listen("localhost:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		if req, err := l.Next(ctx); err == nil {
			_, _ = req.Accept(ctx, []byte("hello"), nil) // a failure shows in Dial too
		}
	}()
	ep, err := a.Dial(ctx, l.Addr().String(), nil, nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", ep.PrivateData())
}

// One function serves the adapters of two managers.
func Example() {
	overTCP, err := scm.Open("", nil)
	if err != nil {
		log.Fatal(err)
	}
	greet(context.Background(), overTCP.Manager())

	overUD, err := ucm.Open("", nil)
	if err != nil {
		log.Fatal(err)
	}
	greet(context.Background(), overUD.Manager())
}
