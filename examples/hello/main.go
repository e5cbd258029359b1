// Hello is the README's program: a server and its client, over RDMA if the host has it.
package main

import (
	"fmt"
	"io"
	"log"

	"github.com/purerdma/purerdma/rdmanet"
)

func main() {
	listener := must(rdmanet.Listen("tcp", ":7000")) // in place of net.Listen
	defer listener.Close()
	go func() {
		conn := must(listener.Accept())
		defer conn.Close()
		must(io.WriteString(conn, "hello"))
	}()

	conn := must(rdmanet.Dial("tcp", "localhost:7000")) // in place of net.Dial
	defer conn.Close()
	fmt.Printf("%s (RDMA: %t)\n", must(io.ReadAll(conn)), rdmanet.IsRDMA(conn))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
