package rdmanet

import (
	"cmp"
	"errors"
	"log/slog"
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

// surveyLifetime is how long the list of devices and their addresses is believed.
// Nothing tells of a new device, or that a software device is being removed.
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

var ports struct {
	// opening is held while a port is opened, and comes before mu.
	opening sync.Mutex

	mu sync.Mutex
	// open also has the ports that are closing, and those whose device has failed.
	open   map[*port]bool
	closed Stats // the sums of the ports that have closed
}

// recent keeps a function's result for surveyLifetime.
type recent[T any] struct {
	mu    sync.Mutex
	value T
	err   error
	made  time.Time
}

func (r *recent[T]) get(find func() (T, error)) (T, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.made) >= surveyLifetime {
		r.value, r.err = find()
		r.made = time.Now()
	}
	return r.value, r.err
}

var (
	usable recent[struct{}]
	survey recent[route.Ports]
)

// checkHost returns why this process can use no device, or nil. It opens none.
func checkHost() error {
	_, err := usable.get(func() (struct{}, error) { return struct{}{}, findUsable() })
	return err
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
	all, err := survey.get(route.Survey)
	if err != nil {
		return nil, err
	}
	key := portKey{options: o}
	if key.device, key.number, err = all.For(ip); err != nil {
		return nil, err
	}
	ports.opening.Lock()
	defer ports.opening.Unlock()
	if p := useOpen(key); p != nil {
		return p, nil
	}
	empty, err := sys.EmptySocket()
	if err != nil {
		return nil, err
	}
	adapter, err := ucm.Open(key.device, &ucm.Config{Port: key.number, Logger: o.log, KeepAlive: o.keepAlive})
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
