package scm

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/adapter"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// MaxPrivateData is the most private data, in bytes, that a request, a reply or
// a rejection carries.
const MaxPrivateData = cr.MaxPrivateData

// RejectError is a listener's refusal: errors.AsType[*RejectError] finds it in a
// dial's error. Its PrivateData is what the listener sent, and ByManager tells
// that the listener's connection manager refused and not its application.
type RejectError = cr.RejectError

// Config holds an adapter's options. Nil and zero fields mean the defaults.
type Config struct {
	_ [0]func()
	// Port is the device's port, from 1. The default is the first active one.
	Port int
	// GIDIndex fixes the source GID, as in new(0). By default one is chosen at
	// each handshake: RoCE v2, of the route's or the peer's family and scope.
	// A dialer of uDAPL, which always uses index 0, must do so too.
	GIDIndex *int
	// CommandRoute is the way that commands take to the kernel.
	CommandRoute uverbs.CommandRoute
	// HandshakeTimeout bounds a handshake, the wait for the application's
	// answer included. The default is 20 s.
	HandshakeTimeout time.Duration
	// KeepAlive is about how long an idle peer's host can be unreachable before
	// its connection fails. The default is 30 s, and a negative value is for ever.
	KeepAlive time.Duration
	// MaxPending caps the connections that wait for each listener's Next. Silent
	// ones make room, and valid requests wait in the kernel. The default is 1024.
	MaxPending int
	// Logger hears of lacking resources at Warn level, of failed handshakes at
	// Info, and of connections at Debug. The default is no logging.
	Logger *slog.Logger
}

func (cfg *Config) options() adapter.Options {
	if cfg == nil {
		return adapter.Options{}
	}
	return adapter.Options{Port: cfg.Port, GIDIndex: cfg.GIDIndex, CommandRoute: cfg.CommandRoute, Poller: cr.Config{
		HandshakeTimeout: cfg.HandshakeTimeout, KeepAlive: cfg.KeepAlive, MaxPending: cfg.MaxPending, Logger: cfg.Logger,
	}}
}

// Adapter is an open device port with its poller. It owns the listeners and
// endpoints made from it, and is safe for concurrent use.
type Adapter struct{ base *adapter.Base }

// Open opens the named device. An empty name means the only usable one; if
// there are several, the error lists them.
func Open(device string, cfg *Config) (*Adapter, error) {
	return wrap(adapter.Open(device, cfg.options()))
}

// OpenFor opens the device that the route to address leaves by. If that route
// has no device, as for localhost, the only usable one serves.
func OpenFor(ctx context.Context, address string, cfg *Config) (*Adapter, error) {
	return wrap(adapter.OpenFor(ctx, address, cfg.options()))
}

func wrap(base *adapter.Base, err error) (*Adapter, error) {
	if err != nil {
		return nil, opError("open", err)
	}
	return &Adapter{base}, nil
}

// opError says what was tried.
func opError(tried string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("scm: %s: %w", tried, err)
}

// Device returns the adapter's device. It stays the adapter's to close.
func (a *Adapter) Device() *uverbs.Device { return a.base.Device }

// PD returns the protection domain that the adapter's endpoints share, for
// rc.Register, rc.Share and rc.Prepare. It stays the adapter's to close.
func (a *Adapter) PD() *uverbs.PD { return a.base.PD }

// Port returns the number of the device's port that the adapter uses.
func (a *Adapter) Port() int { return a.base.Port }

// DefaultGID returns the source GID that is chosen now when neither a route nor
// a peer calls for another.
func (a *Adapter) DefaultGID() (uverbs.GIDEntry, error) {
	entry, err := a.base.GIDs.Default()
	return entry, opError("choose a GID", err)
}

// NewUD makes an endpoint for datagrams. [Adapter.DialUD] and
// [Request.AcceptUD] find its peers.
func (a *Adapter) NewUD(cfg *ud.Config) (*ud.Endpoint, error) {
	u, err := a.base.NewUD(cfg, cr.UDQKey)
	return u, opError("new UD endpoint", err)
}

// Stats holds an adapter's live counts.
type Stats struct {
	_ [0]func()
	// Handshakes counts connection records by state, and failed handshakes.
	Handshakes cr.Stats
	// Objects counts QPs, AHs and the like, and pinned bytes.
	Objects uverbs.Stats
	// DatagramsDropped sums ud.Stats.Dropped over all endpoints so far.
	DatagramsDropped uint64
}

// Stats returns the current counts. It also works after Close.
func (a *Adapter) Stats() Stats {
	return Stats{Handshakes: a.base.Poller.Stats(), Objects: a.base.Device.Stats(), DatagramsDropped: a.base.Dropped.Load()}
}

// Close ends the handshakes in progress, closes every listener and endpoint as
// their own Close would, and frees the device with all that is left on it.
// Blocked and later calls fail with net.ErrClosed. Later calls of Close wait for
// the first, and return nil.
func (a *Adapter) Close() error { return opError("close", a.base.Close(nil)) }
