//go:build unix

// Kvcache shares a file of 4 KiB blocks, which its clients fetch in batches straight
// from its memory. One goroutine looks after all the clients. A client reads a batch
// of block numbers from each line of its input, prints the batch's checksum, and
// outlives a restart of the server.
//
//	kvcache serve :7000 blocks.bin
//	echo 5 0 4711 | kvcache get db1:7000
//
// The file stays pinned, so `ulimit -l` must exceed its size by 4 MiB. Anyone who
// reaches the port can read it.
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
)

const blockSize, maxBatch = 4 << 10, 512

func main() {
	log.SetFlags(0)
	device := flag.String("d", "", "the RDMA device, if there are several")
	flag.Parse()
	adapter := must(scm.Open(*device, nil))
	defer adapter.Close() // with all that was made on it
	switch {
	case flag.Arg(0) == "serve" && flag.NArg() == 3:
		serve(adapter, flag.Arg(1), must(os.Open(flag.Arg(2))))
	case flag.Arg(0) == "get" && flag.NArg() == 2:
		get(adapter, flag.Arg(1))
	default:
		log.Fatal("usage: kvcache [-d DEVICE] serve ADDRESS FILE | get ADDRESS")
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func serve(adapter *scm.Adapter, address string, file *os.File) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	blocks := must(syscall.Mmap(int(file.Fd()), 0, int(must(file.Stat()).Size()), syscall.PROT_READ, syscall.MAP_PRIVATE))
	handle := must(must(rc.Share(adapter.PD(), blocks, rc.RemoteRead)).Remote().MarshalBinary())
	clients := must(rc.NewGroup(adapter.PD(), nil))
	listener := must(adapter.Listen(address))
	fmt.Println("listening on", listener.Addr())
	go func() {
		for request, err := listener.Next(ctx); err == nil; request, err = listener.Next(ctx) {
			go request.Accept(ctx, handle, &rc.Config{Group: clients}) //nolint:errcheck // the client gets the error
		}
	}()
	for events := make([]rc.Event, 64); ; {
		n, err := clients.Wait(ctx, events)
		if err != nil && ctx.Err() != nil {
			return
		}
		for _, event := range events[:must(n, err)] {
			if event.Type == rc.EventEnd {
				fmt.Println("a client left:", errors.Join(event.Err, event.Endpoint.Close()))
			}
		}
	}
}

func get(adapter *scm.Adapter, address string) {
	ctx, region := context.Background(), must(rc.Register(adapter.PD(), make([]byte, maxBatch*blockSize)))
	ep, blocks := connect(ctx, adapter, address)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		batch := strings.Fields(lines.Text())
		for err := fetch(ctx, ep, blocks, region, batch); err != nil; err = fetch(ctx, ep, blocks, region, batch) {
			if errors.Is(err, rc.ErrRange) {
				log.Fatal(err)
			}
			_ = ep.Close() // it has failed already
			ep, blocks = connect(ctx, adapter, address)
		}
		fmt.Printf("%08x\n", crc32.ChecksumIEEE(region.Buffer().Bytes()[:len(batch)*blockSize]))
	}
}

// connect tries until the server answers. Its handle is new after each restart.
func connect(ctx context.Context, adapter *scm.Adapter, address string) (ep *rc.Endpoint, blocks rc.Remote) {
	for ; ; time.Sleep(200 * time.Millisecond) {
		ep, err := adapter.Dial(ctx, address, nil, &rc.Config{SendDepth: 127})
		if err == nil {
			err = blocks.UnmarshalBinary(ep.PrivateData())
			return must(ep, err), blocks
		}
		log.Println(err)
	}
}

// fetch has up to SendDepth reads in flight.
func fetch(ctx context.Context, ep *rc.Endpoint, blocks rc.Remote, region *rc.Region, batch []string) error {
	var reads []rc.Op
	for i, number := range batch {
		offset := int(must(strconv.ParseInt(number, 10, 32))) * blockSize
		reads = append(reads, rc.ReadOp(must(region.Slice(i*blockSize, blockSize)), blocks, offset))
	}
	ticket, err := ep.Post(ctx, reads...)
	if err != nil {
		return err
	}
	return ep.Wait(ctx, ticket)
}
