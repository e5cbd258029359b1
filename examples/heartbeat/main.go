// Heartbeat is a group of peers that watch each other with datagrams. Each has
// one UD endpoint, however many others there are.
//
//	heartbeat a :7000
//	heartbeat b :7000 host-a:7000
//	heartbeat c :7000 host-a:7000 host-b:7000
//
// A newcomer finds the others by a handshake. They need none with it, since
// every sender can be replied to.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"time"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/ud"
)

var (
	device  = flag.String("d", "", "the RDMA device, if there are several")
	every   = flag.Duration("every", time.Second, "the time between heartbeats")
	silence = flag.Duration("silence", 5*time.Second, "the silence after which a peer is down")
)

func main() {
	log.SetFlags(0)
	if flag.Parse(); flag.NArg() < 2 || *every <= 0 {
		log.Fatal("usage: heartbeat [-d DEVICE] [-every 1s] [-silence 5s] NAME ADDRESS [PEER...]")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, flag.Arg(0), flag.Arg(1), flag.Args()[2:])
	if stop(); !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

type member struct {
	name  string // empty until it is heard
	heard time.Time
}

func run(ctx context.Context, name, address string, others []string) error {
	adapter, err := scm.Open(*device, nil)
	if err != nil {
		return err
	}
	defer adapter.Close()
	u, err := adapter.NewUD(nil)
	if err != nil {
		return err
	}
	listener, err := adapter.Listen(address)
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.Addr())
	go welcome(ctx, listener, u)

	members := map[ud.Addr]member{}
	for _, other := range others {
		peer, err := adapter.DialUD(ctx, u, other, nil)
		if err != nil {
			return err
		}
		members[peer.Addr] = member{heard: time.Now()}
	}
	for {
		for addr, m := range members {
			if time.Since(m.heard) > *silence {
				fmt.Println("down", cmp.Or(m.name, addr.String()))
				delete(members, addr)
				u.Forget(addr)
			} else if err := u.SendTo(ctx, []byte(name), addr); err != nil && ctx.Err() == nil {
				log.Println(err)
			}
		}
		if err := listen(ctx, u, members); err != nil {
			return err
		}
	}
}

// welcome tells each newcomer the address of u.
func welcome(ctx context.Context, listener *scm.Listener, u *ud.Endpoint) {
	for {
		request, err := listener.Next(ctx)
		if err != nil {
			return
		}
		go func() {
			if _, err := request.AcceptUD(ctx, u, nil); err != nil {
				log.Println(err)
			}
		}()
	}
}

// listen takes heartbeats until it is time for our next one.
func listen(ctx context.Context, u *ud.Endpoint, members map[ud.Addr]member) error {
	round, cancel := context.WithTimeout(ctx, *every)
	defer cancel()
	for name := make([]byte, u.MaxPayload()); ; {
		n, from, err := u.RecvFrom(round, name)
		switch {
		case round.Err() != nil && err != nil:
			return ctx.Err()
		case err != nil && !errors.Is(err, io.ErrShortBuffer):
			return err
		case members[from].name != string(name[:n]):
			fmt.Printf("up %s\n", name[:n])
		}
		members[from] = member{string(name[:n]), time.Now()}
	}
}
