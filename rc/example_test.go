package rc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"time"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
)

// connect returns both ends of a connection within this process.
func connect(ctx context.Context) (adapter *scm.Adapter, client, server *rc.Endpoint) {
	adapter = must(scm.Open("", nil))
	listener := must(adapter.Listen("localhost:0"))
	accepted := make(chan *rc.Endpoint)
	go func() { accepted <- must(must(listener.Next(ctx)).Accept(ctx, nil, nil)) }()
	client = must(adapter.Dial(ctx, listener.Addr().String(), nil, nil))
	return adapter, client, <-accepted
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	ctx := context.Background()
	adapter, client, server := connect(ctx)
	defer adapter.Close()

	if err := errors.Join(client.Send(ctx, []byte("hello")), client.Close()); err != nil {
		log.Fatal(err)
	}
	message := make([]byte, 4096)
	n := must(server.Recv(ctx, message))
	_, err := server.Recv(ctx, message)
	fmt.Printf("%s, then %v\n", message[:n], err)
}

func ExampleEndpoint_Read() {
	ctx := context.Background()
	adapter, client, server := connect(ctx)
	defer adapter.Close()

	// The server opens some memory for reading, and sends its handle.
	grant := must(server.Share([]byte("the quick brown fox"), rc.RemoteRead))
	if err := server.Send(ctx, must(grant.Remote().MarshalBinary())); err != nil {
		log.Fatal(err)
	}

	// From here on the server's program takes no part.
	var remote rc.Remote
	handle := make([]byte, rc.RemoteSize)
	if err := remote.UnmarshalBinary(handle[:must(client.Recv(ctx, handle))]); err != nil {
		log.Fatal(err)
	}
	buf := must(client.Register(make([]byte, 5))).Buffer()
	if err := client.Read(ctx, buf, remote, 4); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", buf.Bytes())
}

func ExampleEndpoint_Post() {
	ctx := context.Background()
	adapter, client, server := connect(ctx)
	defer adapter.Close()
	shared := []byte("....-....")
	remote := must(server.Share(shared, rc.RemoteWrite)).Remote()

	// Two writes with one doorbell. The second tells the server of both.
	region := must(client.Register([]byte("pingpong")))
	ticket := must(client.Post(ctx,
		rc.WriteOp(must(region.Slice(0, 4)), remote, 0),
		rc.WriteOp(must(region.Slice(4, 4)), remote, 5).WithImm(7),
	))
	if err := client.Wait(ctx, ticket); err != nil {
		log.Fatal(err)
	}
	message := must(server.RecvMessage(ctx, nil))
	fmt.Printf("%d: %s\n", message.Imm, shared)
}

func ExampleEndpoint_Done() {
	adapter, client, server := connect(context.Background())
	defer adapter.Close()

	go client.Close() //nolint:errcheck // nothing was sent
	<-server.Done()
	fmt.Println(server.Err())
}

func ExampleTicket_Done() {
	ctx := context.Background()
	adapter, client, server := connect(ctx)
	defer adapter.Close()
	remote := must(server.Share([]byte("in time"), rc.RemoteRead)).Remote()
	buf := must(client.Register(make([]byte, remote.Len()))).Buffer()

	ticket := must(client.Post(ctx, rc.ReadOp(buf, remote, 0)))
	limited, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := client.Wait(limited, ticket); err != nil {
		// After a timeout the connection is still up, and the device still has buf.
		<-ticket.Done()
		log.Fatal(err)
	}
	fmt.Printf("%s\n", buf.Bytes())
}

func ExampleJoin() {
	ctx := context.Background()
	adapter, client, server := connect(ctx)
	defer adapter.Close()

	header, body := must(client.Register([]byte("head, "))), must(client.Register([]byte("body")))
	if err := client.SendFrom(ctx, rc.Join(header.Buffer(), body.Buffer())); err != nil {
		log.Fatal(err)
	}
	message := make([]byte, 4096)
	fmt.Printf("%s\n", message[:must(server.Recv(ctx, message))])
}

func ExampleGroup() {
	ctx := context.Background()
	adapter := must(scm.Open("", nil))
	defer adapter.Close()
	group := must(rc.NewGroup(adapter.PD(), nil))
	defer group.Close()
	listener := must(adapter.Listen("localhost:0"))
	go func() {
		for request, err := listener.Next(ctx); err == nil; request, err = listener.Next(ctx) {
			must(request.Accept(ctx, nil, &rc.Config{Group: group}))
		}
	}()
	go func() {
		client := must(adapter.Dial(ctx, listener.Addr().String(), nil, nil))
		defer client.Close()
		must(client.TrySend([]byte("ping")))
		must(client.Recv(ctx, make([]byte, 4096)))
	}()

	// One goroutine serves every client.
	for events := make([]rc.Event, 64); ; {
		for _, event := range events[:must(group.Wait(ctx, events))] {
			switch event.Type {
			case rc.EventMessage:
				fmt.Printf("%s, ", event.Data)
				if sent, _ := event.Endpoint.TrySend(event.Data); !sent {
					event.Endpoint.Abort(errors.New("the client reads no replies"))
				}
			case rc.EventEnd:
				fmt.Println(errors.Join(event.Err, event.Endpoint.Close()))
				return
			}
		}
	}
}

func ExampleConn() {
	adapter := must(scm.Open("", nil))
	defer adapter.Close()
	listener := must(adapter.ListenStream("localhost:0", nil))
	go func() {
		conn := must(listener.Accept())
		defer conn.Close()
		must(io.Copy(conn, conn))
	}()

	conn := must(adapter.DialStream(context.Background(), listener.Addr().String(), nil))
	must(io.WriteString(conn, "echo"))
	if err := conn.(*rc.Conn).CloseWrite(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", must(io.ReadAll(conn)))
}

func ExampleRemote() {
	// What a C peer has sent: an address, an rkey and a length.
	remote := must(rc.NewRemote(0x7f0011223000, 0x1234, 4096, rc.RemoteRead))
	half := must(remote.Slice(2048, 2048))
	fmt.Printf("%#x %d %v\n", half.Addr(), half.Len(), half.Access())
	_, err := half.Slice(2048, 1)
	fmt.Println(err)
	// Output:
	// 0x7f0011223800 2048 read
	// rc: slice: out of range: 1 bytes at offset 2048, of 2048
}
