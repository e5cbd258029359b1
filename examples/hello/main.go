// Hello is the README's program: a server and its client, over RDMA.
package main

import (
	"context"
	"io"
	"log"
	"os"

	"github.com/purerdma/purerdma/scm"
)

func main() {
	adapter := must(scm.Open("", nil)) // the only RDMA device
	defer adapter.Close()

	listener := must(adapter.ListenStream(":7000", nil)) // a net.Listener
	go func() {
		conn := must(listener.Accept())
		defer conn.Close()
		must(io.WriteString(conn, "hello over RDMA\n"))
	}()

	conn := must(adapter.DialStream(context.Background(), "localhost:7000", nil)) // a net.Conn
	must(io.Copy(os.Stdout, conn))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
