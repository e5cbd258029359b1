// Package adapter is what the connection managers share: a device with its PD
// and poller, the ownership of all that is made on them, and streams.
package adapter

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/option"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Options is the part of a manager's configuration that a Base takes.
type Options struct {
	Port         int
	GIDIndex     *int
	CommandRoute uverbs.CommandRoute
	Poller       cr.Config // its Logger serves the whole adapter
}

// Base is the manager-independent part of an adapter. It is safe for
// concurrent use.
type Base struct {
	Device *uverbs.Device
	PD     *uverbs.PD
	Port   int
	LID    uint16
	Poller *cr.Poller
	GIDs   route.Picker
	Log    *slog.Logger
	// Dropped counts the datagrams that the UD endpoints have dropped.
	Dropped atomic.Uint64

	// closing ends when Close starts.
	closing    context.Context
	startClose context.CancelFunc
	operations sync.WaitGroup
	closeOnce  sync.Once

	mu       sync.Mutex // orders operations.Add before Close's Wait
	newest   *operation // of those in progress
	children map[*Child]bool
	// udOpen has a context for each UD endpoint, which ends when it has closed.
	udOpen map[*ud.Endpoint]context.Context
}

// Open opens the named device, or the only usable one.
func Open(name string, opts Options) (*Base, error) {
	b := &Base{children: map[*Child]bool{}, udOpen: map[*ud.Endpoint]context.Context{}}
	if err := b.build(name, opts); err != nil {
		return nil, errors.Join(err, b.free())
	}
	b.closing, b.startClose = context.WithCancel(context.Background())
	return b, nil
}

// OpenFor opens the device that the route to address leaves by.
func OpenFor(ctx context.Context, address string, opts Options) (*Base, error) {
	name, port, err := route.DeviceFor(ctx, address, &uverbs.Config{CommandRoute: opts.CommandRoute})
	if err != nil {
		return nil, err
	}
	opts.Port = cmp.Or(opts.Port, port)
	return Open(name, opts)
}

func (b *Base) build(name string, opts Options) (err error) {
	if b.Device, err = uverbs.Open(name, &uverbs.Config{CommandRoute: opts.CommandRoute}); err != nil {
		return err
	}
	b.Log = cmp.Or(opts.Poller.Logger, slog.New(slog.DiscardHandler)).With("device", b.Device.Name())
	if err := b.choosePort(opts.Port); err != nil {
		return err
	}
	if b.PD, err = b.Device.NewPD(); err != nil {
		return err
	}
	b.GIDs.Device, b.GIDs.Port = b.Device, b.Port
	if opts.GIDIndex != nil {
		b.GIDs.Index = new(*opts.GIDIndex)
		if _, err := b.GIDs.Fixed(route.Want{}); err != nil {
			return err
		}
	}
	opts.Poller.Logger = b.Log
	b.Poller, err = cr.NewPoller(&opts.Poller)
	return err
}

// choosePort takes the given port, or else the first active one, or else the first.
func (b *Base) choosePort(port int) error {
	first, last := 1, b.Device.Attr().Ports
	if port != 0 {
		if err := option.InRange("the port of "+b.Device.Name(), port, first, last); err != nil {
			return err
		}
		first, last = port, port
	}
	b.Port = first
	for port := first; port <= last; port++ {
		attr, err := b.Device.Port(port)
		if err != nil {
			return err
		}
		if attr.State == uverbs.PortActive {
			b.Port, b.LID = port, attr.LID
			break
		}
	}
	return nil
}

// Connect connects p, and has Close close the endpoint. It belongs inside Do.
// peer.OnClose, if set, is still called.
func (b *Base) Connect(p *rc.Prepared, peer rc.Peer) (*rc.Endpoint, error) {
	child, onClose := b.NewChild(), peer.OnClose
	peer.OnClose = func() {
		if onClose != nil {
			onClose()
		}
		child.Disown()
	}
	ep, err := p.Connect(peer)
	if err == nil {
		child.Own(ep)
	}
	return ep, err
}

// NewUD makes a UD endpoint that Close closes. qkey is the manager's default.
func (b *Base) NewUD(cfg *ud.Config, qkey uint32) (*ud.Endpoint, error) {
	return Do(context.Background(), b, func(context.Context) (u *ud.Endpoint, err error) {
		child := b.NewChild()
		open, closed := context.WithCancel(context.Background())
		u, err = ud.New(ud.Host{
			PD: b.PD, Port: b.Port, Poller: b.Poller, QKey: qkey,
			SourceGID: func(remote uverbs.GID) (int, error) {
				entry, err := b.GIDs.Pick(route.Want{Peer: remote})
				return entry.Index, err
			},
			OnDrop: func() { b.Dropped.Add(1) },
			OnClose: func() {
				closed()
				b.mu.Lock()
				delete(b.udOpen, u)
				b.mu.Unlock()
				child.Disown()
			},
		}, cfg)
		if err != nil {
			closed()
			return nil, err
		}
		b.mu.Lock()
		b.udOpen[u] = open
		b.mu.Unlock()
		child.Own(u)
		return u, nil
	})
}

// Close ends the operations in progress, closes the children, and then frees
// the rest. In between, when no endpoint is left, it calls stopManager if that
// is not nil. Later calls wait for the first, and return nil.
func (b *Base) Close(stopManager func() error) (err error) {
	b.closeOnce.Do(func() {
		b.endOperations()
		if err = closeAll(b.Children()); stopManager != nil {
			err = errors.Join(err, stopManager())
		}
		err = errors.Join(err, b.free())
		b.Log.Debug("adapter closed", "err", err)
	})
	return err
}

// free undoes build, however far that got. The poller goes first, since what
// it reaps may hold AHs of the PD.
func (b *Base) free() error {
	var errs []error
	if b.Poller != nil {
		errs = append(errs, b.Poller.Close())
	}
	if b.PD != nil {
		// It stays if the user has left memory registered, and the device sees to that.
		_ = b.PD.Close()
	}
	if b.Device != nil {
		errs = append(errs, b.Device.Close())
	}
	return errors.Join(errs...)
}

// Children returns what the adapter owns.
func (b *Base) Children() []io.Closer {
	b.mu.Lock()
	defer b.mu.Unlock()
	all := make([]io.Closer, 0, len(b.children))
	for child := range b.children {
		all = append(all, child.closer)
	}
	return all
}
