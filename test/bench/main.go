// Bench compares purerdma with Debian's C tools on this machine's RDMA device,
// and prints the result as Markdown. `make bench` runs it in a guest.
//
// Every figure comes from a client and a server process. Each round runs all of
// them in a new order, with those that are compared next to each other, because a
// shared machine's speed changes from one minute to the next.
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
	"regexp"
	"slices"
	"syscall"
	"time"
)

type settings struct {
	program         string
	shim            string
	short           bool
	rows            string
	rounds          int
	slowRounds      int
	tiny            bool
	timeout, runFor time.Duration
}

func main() {
	log.SetFlags(0)
	if len(os.Args) > 1 && os.Args[1] == roleVerb {
		if err := playRole(os.Args[2:]); err != nil {
			log.Fatal(err)
		}
		return
	}
	var s settings
	flag.StringVar(&s.program, "program", "bin/scm-pingpong", "`path` of scm-pingpong")
	flag.StringVar(&s.shim, "shim", "bin/ucmshim.so", "`path` of test/ucm/testdata/ucmshim.c as a shared library, which uDAPL's ucm needs on RoCE")
	flag.BoolVar(&s.short, "short", false, "run only the main rows")
	flag.StringVar(&s.rows, "rows", "", "run only the rows whose names match this `regexp`")
	flag.IntVar(&s.rounds, "rounds", 8, "how many times each figure is measured")
	flag.IntVar(&s.slowRounds, "slow-rounds", 3, "the same for the rows that make thousands of connections one by one, or keep them open")
	flag.BoolVar(&s.tiny, "tiny", false, "do almost no work, to see that the rows run")
	flag.DurationVar(&s.timeout, "timeout", 30*time.Second, "limit for one run, and ten times that for a slow one")
	flag.DurationVar(&s.runFor, "run-for", time.Second, "about how long one run of a row that moves data lasts")
	list := flag.Bool("list", false, "list the rows")
	flag.Parse()
	if flag.NArg() > 0 || s.rounds < 1 || s.slowRounds < 1 {
		flag.Usage()
		os.Exit(2)
	}
	if *list {
		for _, r := range allRows(fullScale) {
			if !s.short || !r.extra {
				fmt.Printf("%-22s%s\n", r.name, r.work)
			}
		}
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := bench(ctx, s, os.Stdout)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

// bench prints what it has measured even if some runs failed.
func bench(ctx context.Context, s settings, out io.Writer) error {
	chosen, err := regexp.Compile(s.rows)
	if err != nil {
		return fmt.Errorf("-rows: %w", err)
	}
	size := fullScale
	if s.tiny {
		size, s.runFor = tinyScale, 0
	}
	rows := slices.DeleteFunc(allRows(size), func(r row) bool { return s.short && r.extra || !chosen.MatchString(r.name) })
	if len(rows) == 0 {
		return fmt.Errorf("no row matches %q; see -list", s.rows)
	}
	r, err := newRig(s)
	if err != nil {
		return err
	}
	defer r.close()
	start := time.Now()
	measured, err := measure(ctx, r, groupsOf(rows), s.runFor)
	_, writeErr := io.WriteString(out, r.heading(time.Since(start))+tables(rows, measured))
	return errors.Join(err, writeErr)
}
