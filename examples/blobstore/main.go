// Blobstore serves files that its clients read straight from its memory. The
// server only hands out a read-only handle; its program takes no part in the
// transfer.
//
//	blobstore serve :7000 model.bin index.bin
//	blobstore get db1:7000 model.bin > model.bin
//
// The files stay pinned, so `ulimit -l` must exceed their total size. Anyone
// who reaches the port can read them.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"path/filepath"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
)

func main() {
	log.SetFlags(0)
	device := flag.String("d", "", "the RDMA device, if there are several")
	flag.Parse()
	command := map[string]func(context.Context, *scm.Adapter, string, []string) error{"serve": serve, "get": get}[flag.Arg(0)]
	if command == nil || flag.NArg() < 3 {
		log.Fatal("usage: blobstore [-d DEVICE] serve ADDRESS FILE... | get ADDRESS NAME...")
	}
	adapter, err := scm.Open(*device, nil)
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	// Closing the adapter frees all that was made on it.
	err = errors.Join(command(ctx, adapter, flag.Arg(1), flag.Args()[2:]), adapter.Close())
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, adapter *scm.Adapter, address string, files []string) error {
	handles := map[string][]byte{}
	for _, file := range files {
		blob, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		var remote rc.Remote // the zero handle serves for an empty file
		if len(blob) > 0 {
			grant, err := rc.Share(adapter.PD(), blob, rc.RemoteRead)
			if err != nil {
				return err
			}
			remote = grant.Remote()
		}
		handles[filepath.Base(file)], _ = remote.MarshalBinary()
	}
	listener, err := adapter.Listen(address)
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.Addr())
	for {
		request, err := listener.Next(ctx)
		if err != nil {
			return nil // interrupted
		}
		go func() {
			if err := lookUp(ctx, request, handles); !errors.Is(err, io.EOF) && ctx.Err() == nil {
				log.Println(request.RemoteAddr(), err)
			}
		}()
	}
}

// lookUp answers each name with its handle, or with an empty message.
func lookUp(ctx context.Context, request *scm.Request, handles map[string][]byte) error {
	ep, err := request.Accept(ctx, nil, nil)
	if err != nil {
		return err
	}
	defer ep.Close()
	for name := make([]byte, ep.Info().MaxMessage); ; {
		n, err := ep.Recv(ctx, name)
		if err != nil {
			return err
		}
		if err := ep.Send(ctx, handles[string(name[:n])]); err != nil {
			return err
		}
	}
}

func get(ctx context.Context, adapter *scm.Adapter, address string, names []string) error {
	ep, err := adapter.Dial(ctx, address, nil, nil)
	if err != nil {
		return err
	}
	defer ep.Close()
	region, err := ep.Register(make([]byte, 1<<20))
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := fetch(ctx, ep, region.Buffer(), name); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func fetch(ctx context.Context, ep *rc.Endpoint, buf rc.Buffer, name string) error {
	if err := ep.Send(ctx, []byte(name)); err != nil {
		return err
	}
	var remote rc.Remote
	handle := make([]byte, rc.RemoteSize)
	if n, err := ep.Recv(ctx, handle); err != nil {
		return err
	} else if n == 0 {
		return os.ErrNotExist
	} else if err := remote.UnmarshalBinary(handle[:n]); err != nil {
		return err
	}
	for offset := 0; offset < remote.Len(); offset += buf.Len() {
		chunk, err := buf.Slice(0, min(buf.Len(), remote.Len()-offset))
		if err != nil {
			return err
		}
		if err := ep.Read(ctx, chunk, remote, offset); err != nil {
			return err
		}
		if _, err := os.Stdout.Write(chunk.Bytes()); err != nil {
			return err
		}
	}
	return nil
}
