package ud_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/ud"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	// A datagram can be lost, so no wait for one should be endless.
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	adapter := must(scm.Open("", nil))
	defer adapter.Close()
	client, server := must(adapter.NewUD(nil)), must(adapter.NewUD(nil))

	// A handshake tells the client where the server's endpoint is.
	listener := must(adapter.Listen("localhost:0"))
	go func() {
		must(must(listener.Next(ctx)).AcceptUD(ctx, server, nil))
		request := must(server.RecvMessage(ctx, make([]byte, server.MaxPayload())))
		_ = server.SendTo(ctx, []byte("pong"), request.From) // a failure is one more loss
	}()
	peer := must(adapter.DialUD(ctx, client, listener.Addr().String(), nil))

	if err := client.SendTo(ctx, []byte("ping"), peer.Addr); err != nil {
		log.Fatal(err)
	}
	reply := make([]byte, client.MaxPayload())
	n, _, err := client.RecvFrom(ctx, reply)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", reply[:n])
}

func ExamplePacketConn() {
	adapter := must(scm.Open("", nil))
	defer adapter.Close()
	conn := must(adapter.NewUD(nil)).PacketConn()
	if err := conn.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		log.Fatal(err)
	}

	must(conn.WriteTo([]byte("note to self"), conn.LocalAddr()))
	packet := make([]byte, conn.MaxPayload())
	n, _, err := conn.ReadFrom(packet)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", packet[:n])
}

func ExampleParseAddr() {
	addr := must(ud.ParseAddr("192.0.2.1:17/0x78654321"))
	fmt.Println(addr.GID(), addr.QPN(), addr.WithQKey(1))
	// Output: 192.0.2.1 17 192.0.2.1:17/0x1
}
