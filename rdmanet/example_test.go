package rdmanet_test

import (
	"context"
	"errors"
	"expvar"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"

	"github.com/purerdma/purerdma/rdmanet"
	"github.com/purerdma/purerdma/uverbs"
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
			_, _ = io.WriteString(c, "hello")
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

func ExampleDialer_DialContext() {
	dialer := &rdmanet.Dialer{Logger: slog.Default()}
	client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}}
	response, err := client.Get("http://db1:7000/")
	if err != nil {
		log.Fatal(err)
	}
	defer response.Body.Close()
	fmt.Println(response.Status)
}

func ExampleDialer_requireRDMA() {
	dialer := &rdmanet.Dialer{RequireRDMA: true}
	c, err := dialer.DialContext(context.Background(), "tcp", "db1:7000")
	switch {
	case errors.Is(err, uverbs.ErrUnavailable):
		log.Fatal("this host has no RDMA: ", err)
	case err != nil:
		log.Fatal(err) // it says what is wrong with the peer or the path
	}
	defer c.Close()
}

func ExampleReadStats() {
	expvar.Publish("rdmanet", expvar.Func(func() any { return rdmanet.ReadStats() }))
	expvar.Publish("rdma_connections", expvar.Func(func() any { return rdmanet.Connections() }))
}
