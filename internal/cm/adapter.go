package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Config has the fields that each manager's Config documents.
type Config struct {
	Port                        int
	GIDIndex                    *int
	ServiceLevel                uint8
	PKey                        uint16
	CommandRoute                uverbs.CommandRoute
	HandshakeTimeout, KeepAlive time.Duration
	MaxPending                  int
	Logger                      *slog.Logger
}

// adapter implements manager.Adapter.
type adapter struct {
	record.Ref
	manager   *Manager
	host      Host
	transport Transport
	figures   figures

	// closing ends when Close starts.
	closing    context.Context
	startClose context.CancelFunc
	operations sync.WaitGroup
	closeOnce  sync.Once

	mu sync.Mutex // also orders operations.Add before Close's Wait
	// children has what Close closes. Only a UD endpoint has a value.
	children map[io.Closer]*ownUD
}

// ownUD is what an adapter keeps of a UD endpoint.
type ownUD struct {
	open         context.Context // ends when it has closed
	trafficClass uint8
}

// Open opens the named device, or the only usable one.
func (m *Manager) Open(device string, cfg Config) (manager.Adapter, error) {
	a := &adapter{manager: m, children: map[io.Closer]*ownUD{}}
	a.closing, a.startClose = context.WithCancel(context.Background())
	if err := a.build(device, cfg); err != nil {
		return nil, m.describe(errors.Join(err, a.free()), "open")
	}
	return a, nil
}

// OpenFor opens the device that the route to address leaves by.
func (m *Manager) OpenFor(ctx context.Context, address string, cfg Config) (manager.Adapter, error) {
	if err := sys.CheckPlatform(); err != nil {
		return nil, m.describe(err, "open")
	}
	if cfg.GIDIndex != nil {
		cfg.GIDIndex = new(*cfg.GIDIndex) // the call may outlive its caller
	}
	var a manager.Adapter
	var own verbs.Pool // a name look-up must not take a place in setup
	err := own.Do(ctx, noPeer, func() error {
		device, port, err := route.DeviceFor(ctx, address, &uverbs.Config{CommandRoute: cfg.CommandRoute})
		if err != nil {
			return m.describe(err, "open")
		}
		cfg.Port = cmp.Or(cfg.Port, port)
		a, err = m.Open(device, cfg)
		return err
	}, func(err error) {
		if err == nil {
			_ = a.Close() // nobody is left to tell
		}
	})
	switch err {
	case nil:
		return a, nil
	case ctx.Err():
		err = m.describe(err, "open")
	}
	return nil, err
}

func (a *adapter) build(device string, cfg Config) (err error) {
	h := &a.host
	cfg.HandshakeTimeout = cmp.Or(cfg.HandshakeTimeout, record.HandshakeTimeout)
	cfg.KeepAlive = cmp.Or(cfg.KeepAlive, record.KeepAlive)
	cfg.MaxPending = cmp.Or(cfg.MaxPending, record.MaxPending)
	h.Config, h.AbortUD = cfg, a.abortUD
	if h.Device, err = uverbs.Open(device, &uverbs.Config{CommandRoute: cfg.CommandRoute}); err != nil {
		return err
	}
	h.Log = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)).With("device", h.Device.Name())
	if h.Port, err = choosePort(h.Device, cfg.Port); err != nil {
		return err
	}
	if h.PD, err = h.Device.NewPD(); err != nil {
		return err
	}
	h.GIDs = &route.Picker{Device: h.Device, Port: h.Port}
	if cfg.GIDIndex != nil {
		h.GIDs.Index = new(*cfg.GIDIndex)
		if _, err := h.GIDs.Fixed(route.Want{}); err != nil {
			return err
		}
	}
	if err := h.checkFabric(); err != nil {
		return err
	}
	h.Poller, err = cr.NewPoller(&cr.Config{
		HandshakeTimeout: cfg.HandshakeTimeout, KeepAlive: cfg.KeepAlive, MaxPending: cfg.MaxPending, Logger: h.Log,
	})
	if err != nil {
		return err
	}
	h.Records = record.TableOf(h.Poller)
	a.Ref = h.Records.Ref()
	a.transport, err = a.manager.Start(h)
	return err
}

// choosePort takes the given port, or else the first active one, or else the first.
func choosePort(dev *uverbs.Device, port int) (int, error) {
	ports := dev.Attr().Ports
	switch {
	case port > 0 && port <= ports:
		return port, nil
	case port != 0 && ports == 1:
		return 0, fmt.Errorf("%s has one port, so there is no port %d: %w", dev.Name(), port, os.ErrInvalid)
	case port != 0:
		return 0, fmt.Errorf("%s has ports 1 to %d, so there is no port %d: %w", dev.Name(), ports, port, os.ErrInvalid)
	}
	for port := 1; port <= ports; port++ {
		if attr, err := dev.Port(port); err != nil || attr.State == uverbs.PortActive {
			return port, err
		}
	}
	return 1, nil
}

func (a *adapter) Device() *uverbs.Device { return a.host.Device }
func (a *adapter) PD() *uverbs.PD         { return a.host.PD }
func (a *adapter) Port() int              { return a.host.Port }

func (a *adapter) DefaultGID() (uverbs.GIDEntry, error) {
	entry, err := a.host.GIDs.Default()
	return entry, a.manager.describe(err, "choose a GID")
}

func (a *adapter) NewUD(cfg *ud.Config) (*ud.Endpoint, error) {
	u, err := run(context.Background(), a, func(context.Context) (u *ud.Endpoint, err error) {
		if watcher, ok := a.transport.(DeviceWatcher); ok {
			watcher.WatchDevice()
		}
		open, closed := context.WithCancel(context.Background())
		u, err = ud.New(ud.Host{
			PD: a.host.PD, Port: a.host.Port, Poller: a.host.Poller, QKey: a.manager.QKey,
			PathMTU: a.host.GIDs.MTU, PKeyIndex: a.host.PKeyIndex, ServiceLevel: a.host.Config.ServiceLevel,
			SourceGID: func(remote uverbs.GID) (int, error) {
				source, err := a.host.GIDs.Pick(route.Want{Peer: remote})
				return source.Index, err
			},
			OnClose: func() {
				closed()
				a.figures.retireUD(u)
				a.disown(u)
			},
		}, a.host.fitUD(cfg))
		if err != nil {
			closed()
			return nil, err
		}
		a.figures.addUD(u)
		a.mu.Lock()
		defer a.mu.Unlock()
		a.children[u] = &ownUD{open, cmp.Or(cfg, &ud.Config{}).TrafficClass}
		return u, nil
	})
	return u, a.manager.describe(err, "new UD endpoint")
}

func (a *adapter) abortUD(cause error) {
	for _, child := range a.owned() {
		if u, ok := child.(*ud.Endpoint); ok {
			u.Abort(cause)
		}
	}
}

// own has Close close child, whose Close must be idempotent, wait for a call in
// progress and end with disown. It belongs inside run.
func (a *adapter) own(child io.Closer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.children[child] = nil
}

func (a *adapter) disown(child io.Closer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.children, child)
}

func (a *adapter) owned() []io.Closer {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Keys(a.children))
}

func (a *adapter) Close() (err error) {
	a.closeOnce.Do(func() {
		a.mu.Lock()
		a.startClose()
		a.mu.Unlock()
		a.operations.Wait()
		err = errors.Join(closeAll(a.owned()), a.transport.Close(), a.free())
		a.host.Log.Debug("adapter closed", "err", err)
	})
	return a.manager.describe(err, "close")
}

// closeAll closes all at once, so that their waits for their peers overlap.
func closeAll[T io.Closer](closers []T) error {
	errs := make([]error, len(closers))
	var all sync.WaitGroup
	for i, closer := range closers {
		all.Go(func() { errs[i] = closer.Close() })
	}
	all.Wait()
	return errors.Join(errs...)
}

// free undoes build, however far that got. The poller goes first, since what
// it reaps may hold AHs of the PD.
func (a *adapter) free() error {
	h := &a.host
	if h.Poller != nil {
		_ = h.Poller.Close() // it never fails
	}
	if h.PD != nil {
		_ = h.PD.Close() // if the user has left memory registered, the device frees both
	}
	if h.Device != nil {
		return h.Device.Close()
	}
	return nil
}
