package cma

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/adapter"
	"github.com/purerdma/purerdma/internal/defaults"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// RejectError is a listener's refusal: errors.AsType[*RejectError] finds it in a
// dial's error. Its PrivateData is what the listener sent, and ByManager tells
// that the listener's connection manager refused and not its application.
//
// PrivateData is padded to [MaxRejectData], or to [MaxUDReplyData] for UD.
// With ByManager it has none, and Reason says why.
type RejectError = cr.RejectError

// Config holds an adapter's options. Nil and zero fields mean the defaults.
type Config struct {
	_ [0]func()
	// Port is the device's port, from 1. The default is the first active one.
	Port int
	// GIDIndex makes dials leave from the address of that GID, as in new(1). By
	// default the routing table chooses.
	GIDIndex *int
	// CommandRoute is the way that verbs take to the kernel. rdma_cm has only write().
	CommandRoute uverbs.CommandRoute
	// HandshakeTimeout bounds a handshake, the wait for the application's
	// answer included. The default is 20 s.
	HandshakeTimeout time.Duration
	// KeepAlive is how often an idle connection sends an empty RDMA write, which
	// fails it if the peer's host is gone. The default is 30 s, and a negative
	// value sends none.
	KeepAlive time.Duration
	// MaxPending caps the requests that wait for each listener's Next. More are
	// refused. The default is 1024.
	MaxPending int
	// Logger hears of lacking resources at Warn level, of failed handshakes at
	// Info, and of connections at Debug. The default is no logging.
	Logger *slog.Logger
}

func (cfg *Config) withDefaults() (c Config) {
	if cfg != nil {
		c = *cfg
	}
	c.HandshakeTimeout = cmp.Or(c.HandshakeTimeout, defaults.HandshakeTimeout)
	c.KeepAlive = cmp.Or(c.KeepAlive, defaults.KeepAlive)
	c.MaxPending = cmp.Or(c.MaxPending, defaults.MaxPending)
	return c
}

// Adapter is an open device port with its event channel. It owns the listeners
// and endpoints made from it, and is safe for concurrent use.
type Adapter struct {
	base    *adapter.Base
	channel *channel
	cfg     Config

	mu    sync.Mutex
	watch *id // see watchDevice
}

// Open opens the named device. An empty name means the only usable one; if
// there are several, the error lists them.
func Open(device string, cfg *Config) (*Adapter, error) {
	return open(cfg, func(opts adapter.Options) (*adapter.Base, error) { return adapter.Open(device, opts) })
}

// OpenFor opens the device that the route to address leaves by. If that route
// has no device, as for localhost, the only usable one serves.
func OpenFor(ctx context.Context, address string, cfg *Config) (*Adapter, error) {
	return open(cfg, func(opts adapter.Options) (*adapter.Base, error) { return adapter.OpenFor(ctx, address, opts) })
}

func open(cfg *Config, openBase func(adapter.Options) (*adapter.Base, error)) (*Adapter, error) {
	c := cfg.withDefaults()
	base, err := openBase(adapter.Options{Port: c.Port, GIDIndex: c.GIDIndex, CommandRoute: c.CommandRoute, Poller: cr.Config{
		HandshakeTimeout: c.HandshakeTimeout, MaxPending: c.MaxPending, Logger: c.Logger,
	}})
	if err != nil {
		return nil, opError("open", err)
	}
	ch, err := openChannel(base.Device.Name(), base.Log)
	if err != nil {
		return nil, opError("open", errors.Join(err, base.Close(nil)))
	}
	a := &Adapter{base: base, channel: ch, cfg: c}
	a.watchDevice()
	return a, nil
}

// opError says what was tried.
func opError(tried string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cma: %s: %w", tried, err)
}

// Device returns the adapter's device. It stays the adapter's to close.
func (a *Adapter) Device() *uverbs.Device { return a.base.Device }

// PD returns the protection domain that the adapter's endpoints share, for
// rc.Register, rc.Share and rc.Prepare. It stays the adapter's to close.
func (a *Adapter) PD() *uverbs.PD { return a.base.PD }

// Port returns the number of the device's port that the adapter uses.
func (a *Adapter) Port() int { return a.base.Port }

// DefaultGID returns the source GID that is chosen now when neither a route nor
// a peer calls for another. A dial to localhost goes to its address.
func (a *Adapter) DefaultGID() (uverbs.GIDEntry, error) {
	entry, err := a.base.GIDs.Default()
	return entry, opError("choose a GID", err)
}

// carries reports whether the kernel has bound a cm_id to the adapter's port.
func (a *Adapter) carries(r *abi.CMEnds) bool {
	return binary.BigEndian.Uint64(r.NodeGUID[:]) == a.base.Device.Attr().NodeGUID && int(r.Port) == a.base.Port
}

// where names the adapter's port.
func (a *Adapter) where() string {
	return fmt.Sprintf("port %d of %s", a.base.Port, a.base.Device.Name())
}

// NewUD makes an endpoint for datagrams, by default with rdma_cm's Q_Key,
// 0x01234567. [Adapter.DialUD] and [Request.AcceptUD] find its peers.
func (a *Adapter) NewUD(cfg *ud.Config) (*ud.Endpoint, error) {
	u, err := adapter.Do(context.Background(), a.base, func(context.Context) (*ud.Endpoint, error) {
		a.watchDevice()
		return a.base.NewUD(cfg, abi.CMUDQKey)
	})
	return u, opError("new UD endpoint", err)
}

// Stats holds an adapter's live counts.
type Stats struct {
	_ [0]func()
	// Handshakes counts connections and UD peers by state, and failed
	// handshakes. A closed connection is in cr.StateDestroy until the peer has
	// answered its disconnect.
	Handshakes cr.Stats
	// Objects counts QPs, AHs and the like, and pinned bytes.
	Objects uverbs.Stats
	// DatagramsDropped sums ud.Stats.Dropped over all endpoints so far.
	DatagramsDropped uint64
}

// Stats returns the current counts. It also works after Close.
func (a *Adapter) Stats() Stats {
	s := Stats{Handshakes: a.base.Poller.Stats(), Objects: a.base.Device.Stats(), DatagramsDropped: a.base.Dropped.Load()}
	a.channel.addCounts(&s.Handshakes)
	return s
}

// Close ends the handshakes in progress, closes every listener and endpoint as
// their own Close would, and frees the device with all that is left on it.
// Blocked and later calls fail with net.ErrClosed. Later calls of Close wait for
// the first, and return nil.
//
// If the kernel has not freed a cm_id after 10 s, the error wraps
// os.ErrDeadlineExceeded. The endpoints and the device are freed all the same. The
// cm_ids go in the background, and the event channel after the last of them.
func (a *Adapter) Close() error { return opError("close", a.base.Close(a.channel.close)) }
