package rdmanet_test

import (
	"fmt"
	"io"
	"log"

	"github.com/purerdma/purerdma/rdmanet"
)

// This runs on any host. It uses RDMA if there is a device.
func Example() {
	l, err := rdmanet.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			fmt.Fprint(c, "hello")
			c.Close()
		}
	}()

	c, err := rdmanet.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	log.Print("over RDMA: ", rdmanet.IsRDMA(c))
	greeting, err := io.ReadAll(c)
	fmt.Println(string(greeting), err)
	// Output: hello <nil>
}
