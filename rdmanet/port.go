package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/uverbs"
)

// surveyLifetime is how long the list of devices, and the choice of one for a route,
// are believed. Nothing tells of a new device, or that soft-RoCE's is being removed.
const surveyLifetime = 2 * time.Second

// options are the settings that belong to an open port and not to a connection.
type options struct {
	log       *slog.Logger // may be nil
	keepAlive time.Duration
}

var discard = slog.New(slog.DiscardHandler)

func (o options) logger() *slog.Logger { return cmp.Or(o.log, discard) }

// port is an open device port, which dialers and listeners with the same options share.
type port struct {
	manager.Adapter
	key   portKey
	empty *os.File // for idleCheck
	users int      // guarded by ports.mu
}

type portKey struct {
	device string
	number int
	options
}

// choice is the port that a route leads to, or why there is none.
type choice struct {
	device string
	number int
	err    error
	made   time.Time
}

var ports struct {
	// opening is held while a port is chosen and opened. It guards choices, which
	// are by the route's source address, and comes before mu.
	opening sync.Mutex
	choices map[netip.Addr]choice

	mu sync.Mutex
	// open also has the ports that are closing, and those whose device has failed.
	open   map[*port]bool
	closed Stats // the sums of the ports that have closed
}

var survey struct {
	sync.Mutex
	err  error
	made time.Time
}

// checkHost returns why this process can use no device, or nil.
func checkHost() error {
	survey.Lock()
	defer survey.Unlock()
	if time.Since(survey.made) >= surveyLifetime {
		survey.err, survey.made = findUsable(), time.Now()
	}
	return survey.err
}

func findUsable() error {
	devices, err := uverbs.Devices()
	for _, d := range devices {
		if d.Err == nil {
			return nil
		}
		err = errors.Join(err, d.Err)
	}
	return err
}

// usePort returns the port that the route to ip leaves by, for the caller to release.
// It blocks while a device opens.
func usePort(ip netip.Addr, o options) (*port, error) {
	to := netip.AddrPortFrom(ip, 1)
	source, err := sys.RouteSource(netip.Addr{}, to)
	if err != nil {
		return nil, err
	}
	ports.opening.Lock()
	defer ports.opening.Unlock()
	c := choose(source, to)
	if c.err != nil {
		return nil, c.err
	}
	key := portKey{c.device, c.number, o}
	if p := useOpen(key); p != nil {
		return p, nil
	}
	empty, err := sys.EmptySocket()
	if err != nil {
		return nil, err
	}
	adapter, err := ucm.Open(c.device, &ucm.Config{Port: c.number, Logger: o.log, KeepAlive: o.keepAlive})
	if err != nil {
		return nil, errors.Join(err, empty.Close())
	}
	p := &port{adapter.Manager(), key, empty, 1}
	ports.mu.Lock()
	defer ports.mu.Unlock()
	if ports.open == nil {
		ports.open = map[*port]bool{}
	}
	ports.open[p] = true
	return p, nil
}

// choose needs ports.opening. Of several ports that no route leads to, it takes the first.
func choose(source netip.Addr, to netip.AddrPort) choice {
	maps.DeleteFunc(ports.choices, func(_ netip.Addr, c choice) bool { return time.Since(c.made) >= surveyLifetime })
	c, known := ports.choices[source]
	if known {
		return c
	}
	c.device, c.number, c.err = route.DeviceFor(context.Background(), to.String(), nil)
	if c.made = time.Now(); c.device != "" {
		c.err = nil
	}
	if ports.choices == nil {
		ports.choices = map[netip.Addr]choice{}
	}
	ports.choices[source] = c
	return c
}

func useOpen(key portKey) *port {
	ports.mu.Lock()
	defer ports.mu.Unlock()
	for p := range ports.open {
		if p.key == key && p.users > 0 && verbs.DeviceOf(p.Device()).Err() == nil {
			p.users++
			return p
		}
	}
	return nil
}

// isBusy reports whether the port has a handshake or a connection.
func (p *port) isBusy() bool {
	return record.TableOf(p.Adapter).Stats().Records != record.Stats{}.Records
}

// useAgain adds a use for a caller that has one.
func (p *port) useAgain() {
	ports.mu.Lock()
	defer ports.mu.Unlock()
	p.users++
}

// release ends a use, and closes the device after the last.
func (p *port) release() {
	ports.mu.Lock()
	p.users--
	last := p.users == 0
	ports.mu.Unlock()
	if !last {
		return
	}
	_ = p.Close() // each stream has reported its own failure
	_ = p.empty.Close()
	final := p.Stats()
	ports.mu.Lock()
	defer ports.mu.Unlock()
	delete(ports.open, p)
	ports.closed.add(final)
}
