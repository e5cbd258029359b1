package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
)

// What scm-pingpong does not measure, this program does when its first argument
// is roleVerb. A client prints its figures as JSON.
const roleVerb = "role"

// actor is a process that plays a role. Both ends get the same flags.
type actor struct {
	cm, address        string
	n, depth, messages int
	levels             []int
	duration           time.Duration
	setup              string

	adapter cmtest.Adapter
}

var roles = map[string]func(*actor, context.Context) (figures, error){
	"server": (*actor).serve, "dial": (*actor).dialAll, "growth": (*actor).grow, "busy": (*actor).keepBusy,
	"ud-close": (*actor).closeUD, "tcp-server": (*actor).serveTCP, "tcp-client": (*actor).useTCP,
}

// playRole leaves its endpoints to the kernel, which frees them at exit.
func playRole(args []string) (err error) {
	if len(args) == 0 || roles[args[0]] == nil {
		return fmt.Errorf("no such role: %q", args)
	}
	var a actor
	flags := flag.NewFlagSet(args[0], flag.ExitOnError)
	host, port := flags.String("host", "", "the server's address"), flags.String("port", "", "its port")
	flags.StringVar(&a.cm, "cm", "scm", "connection manager")
	flags.IntVar(&a.n, "n", 0, "connections, handshakes to time, or TCP round trips")
	flags.IntVar(&a.depth, "depth", 100, "handshakes at once")
	flags.IntVar(&a.messages, "messages", 0, "messages to time")
	flags.DurationVar(&a.duration, "for", 0, "how long each phase lasts")
	flags.StringVar(&a.setup, "setup", "", "how the endpoints are made")
	flags.Func("levels", "counts of connections or peers", func(list string) error {
		for text := range strings.SplitSeq(list, ",") {
			n, err := strconv.Atoi(text)
			if err != nil {
				return err
			}
			a.levels = append(a.levels, n)
		}
		return nil
	})
	_ = flags.Parse(args[1:]) // exits on an error
	a.address = net.JoinHostPort(*host, *port)
	if !strings.HasPrefix(args[0], "tcp") {
		// The run as a whole has a limit.
		if a.adapter, err = cmtest.Named(a.cm).Open("", cmtest.Options{HandshakeTimeout: time.Hour}); err != nil {
			return err
		}
	}
	// A context that can end, as a real program's can.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	got, err := roles[args[0]](&a, ctx)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(got)
}

// untilDismissed runs a server's loop until standard input ends.
func untilDismissed(addr net.Addr, loop func() error) error {
	ended := make(chan error, 2)
	go func() { ended <- loop() }()
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		ended <- err
	}()
	log.Printf("listening on %v", addr)
	return <-ended
}

// each calls work for every number below n, from that many workers.
func each(n, workers int, work func(i int) error) error {
	var next atomic.Int64
	var wg sync.WaitGroup
	failures := make([]error, workers)
	for w := range workers {
		wg.Go(func() {
			for i := int(next.Add(1)) - 1; i < n && failures[w] == nil; i = int(next.Add(1)) - 1 {
				failures[w] = work(i)
			}
		})
	}
	wg.Wait()
	return errors.Join(failures...)
}

// inBursts is each as dtestcm does it: a burst starts when the whole of the last has ended.
func inBursts(n, size int, work func(i int) error) error {
	turns, results := make(chan int, size), make(chan error, size)
	defer close(turns)
	for range size - 1 { // the caller takes the first of each burst
		go func() {
			for i := range turns {
				results <- work(i)
			}
		}()
	}
	var err error
	for first := 0; first < n && err == nil; first += size {
		end := min(first+size, n)
		for i := first + 1; i < end; i++ {
			turns <- i
		}
		results <- work(first)
		for range end - first {
			err = errors.Join(err, <-results)
		}
	}
	return err
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
