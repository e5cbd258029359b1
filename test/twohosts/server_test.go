package twohosts

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// A service is what a client wants of the server. It is the first byte of the
// private data, or of the stream.
type service byte

const (
	echo   service = iota // send everything back
	deaf                  // take nothing
	share                 // on an endpoint: send the handle of pattern(sharedSize), then echo
	digest                // on a stream: answer its end with its SHA-256
)

const sharedSize = 1 << 20

// pattern returns bytes that are the same on both hosts, and never repeat.
func pattern(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// serve is the other host's program, for the manager that args names. It prints
// the addresses of its listener and its stream listener. For each address on
// its input it dials an endpoint that echoes.
func serve(link rxe.Link, args []string) error {
	ctx := context.Background()
	a, err := cmtest.Named(args[0]).Open(link.Name, cmtest.Options{})
	if err != nil {
		return err
	}
	defer a.Close()
	l, err := a.Listen(cmtest.AnyPort(link.Addr))
	if err != nil {
		return err
	}
	streams, err := a.ListenStream(cmtest.AnyPort(link.Addr), nil)
	if err != nil {
		return err
	}
	u, err := a.NewUD(nil)
	if err != nil {
		return err
	}
	go report(func() error { return serveRequests(ctx, l, u) })
	go report(func() error { return serveStreams(streams) })
	go report(func() error { return echoDatagrams(ctx, u) })
	fmt.Printf("%v\n%v\n", l.Addr(), streams.Addr())

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		ep, err := a.Dial(ctx, lines.Text(), nil, nil)
		if err != nil {
			return err
		}
		go report(func() error { return serveEndpoint(ctx, ep, echo) })
	}
	return nil
}

// report puts an error where a failed test shows it.
func report(job func() error) {
	if err := job(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
}

func serveRequests(ctx context.Context, l cmtest.Listener, u *ud.Endpoint) error {
	for {
		req, err := l.Next(ctx)
		if err != nil {
			return err
		}
		go report(func() error {
			if req.IsUD() {
				_, err := req.AcceptUD(ctx, u, nil)
				return err
			}
			ep, err := req.Accept(ctx, nil, nil)
			if err != nil {
				return err
			}
			return serveEndpoint(ctx, ep, service(req.PrivateData()[0]))
		})
	}
}

func serveEndpoint(ctx context.Context, ep *rc.Endpoint, wanted service) error {
	if wanted == deaf {
		return nil // the adapter closes it
	}
	defer ep.Close()
	if wanted == share {
		grant, err := ep.Share(pattern(sharedSize), rc.RemoteRead|rc.RemoteWrite|rc.RemoteAtomic)
		if err != nil {
			return err
		}
		handle, _ := grant.Remote().MarshalBinary()
		if err := ep.Send(ctx, handle); err != nil {
			return err
		}
	}
	for buf := make([]byte, ep.Info().MaxMessage); ; {
		n, err := ep.Recv(ctx, buf)
		if err == nil {
			err = ep.Send(ctx, buf[:n])
		}
		if err != nil {
			return err
		}
	}
}

func serveStreams(l net.Listener) error {
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		go report(func() error { return serveStream(conn) })
	}
}

func serveStream(conn net.Conn) error {
	var wanted [1]byte
	_, err := conn.Read(wanted[:])
	if err != nil || service(wanted[0]) == deaf {
		return err // the adapter closes it
	}
	defer conn.Close()
	if service(wanted[0]) == echo {
		_, err = io.Copy(conn, conn)
		return err
	}
	sum := sha256.New()
	if _, err = io.Copy(sum, conn); err == nil {
		_, err = conn.Write(sum.Sum(nil))
	}
	return err
}

func echoDatagrams(ctx context.Context, u *ud.Endpoint) error {
	for buf := make([]byte, u.MaxPayload()); ; {
		n, from, err := u.RecvFrom(ctx, buf)
		if err == nil {
			report(func() error { return u.SendTo(ctx, buf[:n], from) })
		} else if !errors.Is(err, uverbs.ErrPortDown) {
			return err
		}
	}
}
