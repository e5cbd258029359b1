// Httpservice is an ordinary HTTP server and client that run over RDMA. Only
// the listener and the dialer differ from their TCP form.
//
//	httpservice serve :7000
//	httpservice get http://db1:7000/hello/world
//
// The traffic is neither encrypted nor authenticated. For both, use ServeTLS
// and an https URL.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/purerdma/purerdma/scm"
)

func main() {
	log.SetFlags(0)
	device := flag.String("d", "", "the RDMA device, if there are several")
	flag.Parse()
	command := map[string]func(context.Context, *scm.Adapter, string) error{"serve": serve, "get": get}[flag.Arg(0)]
	if command == nil || flag.NArg() != 2 {
		log.Fatal("usage: httpservice [-d DEVICE] serve ADDRESS | get URL")
	}
	adapter, err := scm.Open(*device, nil)
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err = errors.Join(command(ctx, adapter, flag.Arg(1)), adapter.Close())
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, adapter *scm.Adapter, address string) error {
	listener, err := adapter.ListenStream(address, nil)
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.Addr())

	mux := http.NewServeMux()
	mux.HandleFunc("GET /hello/{name}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/plain")
		_, _ = fmt.Fprintf(w, "Hello, %s, over RDMA.\n", r.PathValue("name"))
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		grace, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		defer cancel()
		return server.Shutdown(grace)
	}
}

func get(ctx context.Context, adapter *scm.Adapter, url string) error {
	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return adapter.DialStream(ctx, address, nil)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, response.Status)
	}
	_, err = io.Copy(os.Stdout, response.Body)
	return err
}
