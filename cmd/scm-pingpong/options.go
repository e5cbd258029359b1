package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"time"
)

// options is the command line.
type options struct {
	host       string
	port       int
	literal    string // what follows the port in ucm's literal address: "/QPN/LID"
	manager    string
	device     string
	devicePort int
	gidIndex   *int
	plan       plan
	duration   time.Duration
	logger     *slog.Logger // nil without --verbose

	keep, self, check, full, json, verbose, version, help bool

	given map[string]bool // by long name
}

var defaultPlan = plan{size: 64, iters: 1000, depth: 1, timeout: 10 * time.Second}

// conflicts lists, for a flag, the flags that cannot be given with it.
var conflicts = [][]string{
	{"ud", "stream", "connections", "bw"},
	{"stream", "connections", "depth"},
	{"connections", "bw", "iters", "duration"},
	{"keep", "self"},
	{"check", "keep", "self", "duration"},
}

func parseArgs(args []string) (*options, error) {
	o := &options{port: 18515, manager: "scm", plan: defaultPlan, given: map[string]bool{}}
	hosts, err := o.setFlags(args)
	if err != nil || o.help || o.version {
		return o, err
	}
	for _, names := range conflicts {
		for _, other := range names[1:] {
			if o.given[names[0]] && o.given[other] {
				return nil, fmt.Errorf("--%s does not go with --%s", names[0], other)
			}
		}
	}
	switch {
	case o.full && !o.check:
		return nil, errors.New("--full needs --check")
	case o.duration > 0 && !o.self && len(hosts) == 0:
		return nil, errors.New("--duration needs a host or --self, since the client ends a run")
	}
	if err := o.setHost(hosts); err != nil {
		return nil, err
	}
	return o, o.completePlan()
}

func (o *options) setHost(hosts []string) error {
	if len(hosts) == 0 {
		return nil
	}
	if len(hosts) > 1 {
		return fmt.Errorf("more than one host: %s", strings.Join(hosts, ", "))
	}
	for _, name := range []string{"keep", "self", "check"} {
		if o.given[name] {
			return fmt.Errorf("--%s takes no host, and %q was given", name, hosts[0])
		}
	}
	hostPort, _, isLiteral := strings.Cut(hosts[0], "/")
	if isLiteral && o.manager != "ucm" {
		return fmt.Errorf("%q has a slash, and only --cm ucm takes the form GID:PORT/QPN/LID", hosts[0])
	}
	o.literal = hosts[0][len(hostPort):]
	host, port, err := net.SplitHostPort(hostPort)
	if err != nil {
		host = strings.TrimSuffix(strings.TrimPrefix(hostPort, "["), "]")
	} else {
		flagged := o.port
		if err := setNumber(&o.port, port, 1, 65535); err != nil {
			return fmt.Errorf("the port of %q: %w", hosts[0], err)
		}
		if o.given["port"] && flagged != o.port {
			return fmt.Errorf("two ports: --port %d, and %s", flagged, hosts[0])
		}
	}
	o.host = host
	switch {
	case host == "":
		return fmt.Errorf("%q names no host", hosts[0])
	case o.port == 0:
		return errors.New("a client needs the server's port, not 0")
	}
	return nil
}

// completePlan fills in the defaults that depend on other flags.
func (o *options) completePlan() error {
	p := &o.plan
	if o.duration > 0 && !o.given["iters"] {
		p.iters = maxIters
	}
	if p.op == opAtomic {
		p.size = atomicSize
	}
	switch {
	case o.given["depth"]:
		if !p.bandwidth && p.mode != modeConnections {
			return errors.New("--depth needs --bw or --connections")
		}
	case p.mode == modeConnections:
		p.depth = 100
	case p.bandwidth && p.mode == modeRC:
		p.depth = max(1, min(128, windowBytes/p.size))
	}
	return p.validate()
}

// address is where a client dials and a server listens.
func (o *options) address() string { return net.JoinHostPort(o.host, strconv.Itoa(o.port)) + o.literal }
