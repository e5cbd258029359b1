package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// flag is one command-line flag. value names its argument, and is empty if it takes none.
type flag struct {
	short, long, value, help string
	set                      func(o *options, value string) error
}

var waitNames = []string{uverbs.WaitAuto: "auto", uverbs.WaitPoll: "poll", uverbs.WaitSleep: "sleep"}

var flags = []flag{
	{"p", "port", "PORT", "port of the connection manager (default 18515)",
		func(o *options, v string) error { return setNumber(&o.port, v, 0, math.MaxUint16) }},
	{"d", "ib-dev", "NAME", "RDMA device (default: the route's, or the only one)",
		func(o *options, v string) error { o.device = v; return nil }},
	{"i", "ib-port", "N", "port of the device (default: the first active one)",
		func(o *options, v string) error { return setNumber(&o.devicePort, v, 1, math.MaxUint8) }},
	{"g", "gid-idx", "N", "index of the source GID (default: chosen by the route)",
		func(o *options, v string) error {
			o.gidIndex = new(0)
			return setNumber(o.gidIndex, v, 0, math.MaxInt32)
		}},
	{"m", "mtu", "BYTES", "256, 512, 1024, 2048 or 4096 (default: the path's)",
		func(o *options, v string) error { return setMTU(&o.plan.mtu, v) }},
	{"s", "size", "BYTES", "payload, as in 4096, 64K or 1MiB (default 64)",
		func(o *options, v string) error { return setSize(&o.plan.size, v) }},
	{"n", "iters", "N", "iterations (default 1000)",
		func(o *options, v string) error { return setNumber(&o.plan.iters, v, 1, maxIters) }},
	{"", "duration", "TIME", "run for this long, as in 30s or 5m, or until --iters if given",
		func(o *options, v string) error { return setDuration(&o.duration, v) }},
	{"", "op", "OP", "send, write, read or atomic (default send)",
		func(o *options, v string) error { return setChoice(&o.plan.op, v, opNames) }},
	{"", "ud", "", "use unreliable datagrams", on(func(o *options) { o.plan.mode = modeUD })},
	{"", "stream", "", "use a net.Conn", on(func(o *options) { o.plan.mode = modeStream })},
	{"", "bw", "", "measure bandwidth, with many requests in flight", on(func(o *options) { o.plan.bandwidth = true })},
	{"", "connections", "N", "measure how fast N connections are made",
		func(o *options, v string) error {
			o.plan.mode = modeConnections
			return setNumber(&o.plan.iters, v, 1, maxConnections)
		}},
	{"", "depth", "N", "requests in flight (default 128, fewer above 16K), or\nconnections being made at once (default 100)",
		func(o *options, v string) error { return setNumber(&o.plan.depth, v, 1, maxDepth) }},
	{"", "cm", "NAME", "connection manager: scm, cma or ucm (default scm)",
		func(o *options, v string) error {
			o.manager = strings.ToLower(v)
			return setChoice(new(uint8), v, managerNames)
		}},
	{"", "wait", "MODE", "auto, poll or sleep (default auto: spin, then sleep)",
		func(o *options, v string) error { return setChoice(&o.plan.wait, v, waitNames) }},
	{"e", "events", "", "the same as --wait sleep", on(func(o *options) { o.plan.wait = uverbs.WaitSleep })},
	{"", "timeout", "TIME", "give up after this long without progress (default 10s)",
		func(o *options, v string) error { return setDuration(&o.plan.timeout, v) }},
	{"", "keep", "", "serve any number of clients, until interrupted", on(func(o *options) { o.keep = true })},
	{"", "self", "", "run both ends here", on(func(o *options) { o.self = true })},
	{"", "check", "", "say whether RDMA works here, and if not, why", on(func(o *options) { o.check = true })},
	{"", "full", "", "with --check: also test every operation, in a minute at most", on(func(o *options) { o.full = true })},
	{"", "json", "", "print the result as one JSON object", on(func(o *options) { o.json = true })},
	{"v", "verbose", "", "print the library's log to standard error", on(func(o *options) { o.verbose = true })},
	{"", "version", "", "print the version", on(func(o *options) { o.version = true })},
	{"h", "help", "", "print this help", on(func(o *options) { o.help = true })},
}

const helpHead = `Usage: scm-pingpong [flags]         wait for a client
       scm-pingpong [flags] HOST    connect to the server on HOST, or HOST:PORT

Times RDMA between two processes, and verifies every payload. The server learns
what to do from the client; only --cm and the port must be the same on both.
With --cm ucm, HOST may also be the GID:PORT/QPN/LID that the server prints.

Flags:
`

const helpTail = `
Examples:
  scm-pingpong --check                       does RDMA work here?
  scm-pingpong --check --full                test every operation on each port
  scm-pingpong --self                        time round trips on this machine
  scm-pingpong --keep                        on db1: serve until interrupted
  scm-pingpong db1 --ud -n 100000            time datagrams to db1 and back
  scm-pingpong db1 --op write --bw -s 64K    measure RDMA write bandwidth
  scm-pingpong db1 --connections 1000        measure the connection rate
  scm-pingpong --cm ucm 192.0.2.1:7000/34    dial handshake QP 34, with no look-up
  scm-pingpong db1 -g 0 -p 7000              dial an echo server built on uDAPL

Exit status: 0 for success, 1 for a failure, 2 for wrong usage.
`

func helpText() string {
	const column = 24
	var b strings.Builder
	b.WriteString(helpHead)
	for _, f := range flags {
		names := "      --" + f.long
		if f.short != "" {
			names = "  -" + f.short + ", --" + f.long
		}
		fmt.Fprintf(&b, "%-*s%s\n", column, names+" "+f.value, strings.ReplaceAll(f.help, "\n", "\n"+strings.Repeat(" ", column)))
	}
	return b.String() + helpTail
}

// setFlags applies the flags in args, in getopt's forms, and returns the other
// arguments.
func (o *options) setFlags(args []string) (rest []string, err error) {
	for len(args) > 0 {
		arg := args[0]
		args = args[1:]
		if arg == "--" {
			return append(rest, args...), nil
		}
		if len(arg) < 2 || arg[0] != '-' {
			rest = append(rest, arg)
			continue
		}
		f, value, hasValue := findFlag(arg)
		switch {
		case f == nil:
			return nil, fmt.Errorf("unknown flag %s", arg)
		case f.value == "" && hasValue:
			return nil, fmt.Errorf("--%s takes no value", f.long)
		case f.value != "" && !hasValue:
			if len(args) == 0 {
				return nil, fmt.Errorf("%s needs a value", arg)
			}
			value, args = args[0], args[1:]
		}
		if err := f.set(o, value); err != nil {
			return nil, fmt.Errorf("--%s %q: %w", f.long, value, err)
		}
		o.given[f.long] = true
	}
	return rest, nil
}

// findFlag reads --size, --size=1, -s, -s=1 and -s1, and -size as Go users type it.
func findFlag(arg string) (f *flag, value string, hasValue bool) {
	name, value, hasValue := strings.Cut(arg[1:], "=")
	for i, f := range flags {
		if strings.TrimPrefix(name, "-") == f.long || name != "" && name == f.short {
			return &flags[i], value, hasValue
		}
	}
	for i, f := range flags {
		if f.short == arg[1:2] && f.value != "" {
			return &flags[i], arg[2:], true
		}
	}
	return nil, "", false
}

func on(set func(*options)) func(*options, string) error {
	return func(o *options, _ string) error { set(o); return nil }
}

func setNumber(n *int, text string, low, high int) (err error) {
	*n, err = strconv.Atoi(text)
	if err != nil || *n < low || *n > high {
		return fmt.Errorf("want a number from %d to %d", low, high)
	}
	return nil
}

func setChoice[T ~uint8](choice *T, text string, names []string) error {
	i := slices.Index(names, strings.ToLower(text))
	if i < 0 {
		return fmt.Errorf("want one of %s", strings.Join(names, ", "))
	}
	*choice = T(i)
	return nil
}

var sizeShifts = map[string]int{"": 0, "b": 0, "k": 10, "kb": 10, "kib": 10, "m": 20, "mb": 20, "mib": 20}

func setSize(size *int, text string) error {
	digits := strings.TrimRight(text, "bBiIkKmM")
	shift, known := sizeShifts[strings.ToLower(text[len(digits):])]
	if !known || setNumber(size, digits, 1, maxBytes>>shift) != nil {
		return fmt.Errorf("want a size from 1 to %dM, as in 4096, 64K or 1MiB", maxBytes>>20)
	}
	*size <<= shift
	return nil
}

func setMTU(mtu *uverbs.MTU, text string) error {
	var size int
	if setSize(&size, text) != nil || !uverbs.MTU(size).IsValid() {
		return errors.New("want 256, 512, 1024, 2048 or 4096")
	}
	*mtu = uverbs.MTU(size)
	return nil
}

func setDuration(duration *time.Duration, text string) error {
	d, err := time.ParseDuration(text)
	if err != nil {
		d, err = time.ParseDuration(text + "s")
	}
	if err != nil || d < time.Millisecond || d > maxTimeout {
		return errors.New("want a time from 1ms to 24h, as in 500ms or 30s")
	}
	*duration = d.Truncate(time.Millisecond)
	return nil
}
