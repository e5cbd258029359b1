// Httpservice is an ordinary HTTP server and client that use RDMA where both ends
// can, and else TCP. Only the listener and the dialer differ from their TCP form.
//
//	httpservice serve :7000
//	httpservice get http://db1:7000/hello/world
//	curl http://db1:7000/debug/vars
//
// The traffic is neither encrypted nor authenticated. For both, use ServeTLS
// and an https URL. The figures name every peer, so a real service keeps them
// from the public.
package main

import (
	"context"
	"expvar"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/purerdma/purerdma/rdmanet"
	"github.com/purerdma/purerdma/uverbs"
)

var requireRDMA = flag.Bool("rdma", false, "have get fail, and say why, where it would take TCP")

func main() {
	log.SetFlags(0)
	flag.Parse()
	command := map[string]func(context.Context, string) error{"serve": serve, "get": get}[flag.Arg(0)]
	if command == nil || flag.NArg() != 2 {
		log.Fatal("usage: httpservice serve ADDRESS | [-rdma] get URL")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := command(ctx, flag.Arg(1))
	if stop(); err != nil {
		log.Fatal(err)
	}
}

type transportKey struct{}

func serve(ctx context.Context, address string) error {
	config := rdmanet.ListenConfig{Logger: slog.Default()}
	listener, err := config.Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.Addr())

	expvar.Publish("rdmanet", expvar.Func(func() any { return rdmanet.ReadStats() }))
	expvar.Publish("rdma_connections", expvar.Func(func() any { return rdmanet.Connections() }))
	expvar.Publish("rdma_ports", expvar.Func(func() any { return portCounters() }))
	mux := http.NewServeMux()
	mux.Handle("GET /debug/vars", expvar.Handler())
	mux.HandleFunc("GET /hello/{name}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/plain")
		_, _ = fmt.Fprintf(w, "Hello, %s, over %s.\n", r.PathValue("name"), r.Context().Value(transportKey{}))
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute, ConnContext: withTransport}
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

func withTransport(ctx context.Context, c net.Conn) context.Context {
	if rdmanet.IsRDMA(c) {
		return context.WithValue(ctx, transportKey{}, "RDMA")
	}
	return context.WithValue(ctx, transportKey{}, "TCP")
}

// portCounters returns the kernel's counters of each port that can be read, by names
// such as "mlx5_0/1".
func portCounters() map[string]uverbs.Counters {
	ports := map[string]uverbs.Counters{}
	infos, _ := uverbs.Devices() // a host with no RDMA has none
	for _, info := range infos {
		dev, err := uverbs.Open(info.Name, nil)
		if err != nil {
			continue
		}
		for port := 1; port <= dev.Attr().Ports; port++ {
			if counters, err := dev.Counters(port); err == nil {
				ports[fmt.Sprintf("%s/%d", info.Name, port)] = counters
			}
		}
		_ = dev.Close() // nothing was made on it
	}
	return ports
}

func get(ctx context.Context, url string) error {
	dialer := rdmanet.Dialer{RequireRDMA: *requireRDMA, Logger: slog.Default()}
	client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}}
	defer client.CloseIdleConnections() // or the server would take the exit for a crash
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
		_, _ = io.Copy(io.Discard, response.Body) // only then is the connection idle
		return fmt.Errorf("%s: %s", url, response.Status)
	}
	_, err = io.Copy(os.Stdout, response.Body)
	return err
}
