package cma

import (
	"context"
	"log/slog"
	"net"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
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
	// PKey names the InfiniBand partition of UD endpoints, as in 0x8001. The default
	// is that of the port's first IPoIB address. A connection takes its partition,
	// and every peer its service level, from the kernel's path.
	PKey uint16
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

func (cfg *Config) core() cm.Config {
	if cfg == nil {
		return cm.Config{}
	}
	return cm.Config{
		Port: cfg.Port, GIDIndex: cfg.GIDIndex, PKey: cfg.PKey, CommandRoute: cfg.CommandRoute,
		HandshakeTimeout: cfg.HandshakeTimeout, KeepAlive: cfg.KeepAlive, MaxPending: cfg.MaxPending, Logger: cfg.Logger,
	}
}

// Adapter is an open device port with its event channel. It owns the listeners
// and endpoints made from it, and is safe for concurrent use.
type Adapter struct{ core manager.Adapter }

// Open opens the named device. An empty name means the only usable one; if
// there are several, the error lists them.
func Open(device string, cfg *Config) (*Adapter, error) {
	return wrap(description.Open(device, cfg.core()))
}

// OpenFor opens the device that the route to address leaves by. If that route
// has no device, as for localhost, the only usable one serves.
func OpenFor(ctx context.Context, address string, cfg *Config) (*Adapter, error) {
	return wrap(description.OpenFor(ctx, address, cfg.core()))
}

func wrap(core manager.Adapter, err error) (*Adapter, error) {
	if err != nil {
		return nil, err
	}
	return &Adapter{core}, nil
}

// Manager returns the same adapter in the form that every manager has.
func (a *Adapter) Manager() manager.Adapter { return a.core }

// Device returns the adapter's device. It stays the adapter's to close.
func (a *Adapter) Device() *uverbs.Device { return a.core.Device() }

// PD returns the protection domain that the adapter's endpoints share, for
// rc.Register, rc.Share and rc.Prepare. It stays the adapter's to close.
func (a *Adapter) PD() *uverbs.PD { return a.core.PD() }

// Port returns the number of the device's port that the adapter uses.
func (a *Adapter) Port() int { return a.core.Port() }

// DefaultGID returns the source GID that is chosen now when neither a route nor
// a peer calls for another. A dial to localhost goes to its address.
func (a *Adapter) DefaultGID() (uverbs.GIDEntry, error) { return a.core.DefaultGID() }

// NewUD makes an endpoint for datagrams, by default with rdma_cm's Q_Key,
// 0x01234567. [Adapter.DialUD] and [Request.AcceptUD] find its peers.
func (a *Adapter) NewUD(cfg *ud.Config) (*ud.Endpoint, error) { return a.core.NewUD(cfg) }

// Dial connects to the listener at address. The handshake itself proves the RDMA
// path, so no probe is sent. ctx bounds the handshake, not the connection. A
// refusal gives a *[RejectError], a port with no listener ECONNREFUSED, and
// [Config.HandshakeTimeout] os.ErrDeadlineExceeded.
//
// localhost stands for the address of [Adapter.DefaultGID]. The endpoint's
// private data is padded to [MaxReplyData].
func (a *Adapter) Dial(ctx context.Context, address string, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error) {
	return a.core.Dial(ctx, address, privateData, cfg)
}

// DialPrepared is [Adapter.Dial] for an endpoint that rc.Prepare has made ahead
// of time on the adapter's device and port. It takes p over, even if it fails.
func (a *Adapter) DialPrepared(ctx context.Context, p *rc.Prepared, address string, privateData []byte) (*rc.Endpoint, error) {
	return a.core.DialPrepared(ctx, p, address, privateData)
}

// DialStream connects to an [Adapter.ListenStream] at address. The result is an
// *rc.Conn.
func (a *Adapter) DialStream(ctx context.Context, address string, cfg *rc.StreamConfig) (net.Conn, error) {
	return a.core.DialStream(ctx, address, cfg)
}

// DialUD finds the UD endpoint that the listener at address answers with, and
// makes it a peer of u. The peer's private data is padded to [MaxUDReplyData].
//
// If privateData leaves the last 12 of [MaxUDRequestData] bytes free, they tell
// a listener of this package the address of u. Others see them in the padding.
func (a *Adapter) DialUD(ctx context.Context, u *ud.Endpoint, address string, privateData []byte) (*ud.Peer, error) {
	return a.core.DialUD(ctx, u, address, privateData)
}

// Stats holds an adapter's live counts, in the fields of [manager.Stats]. A closed
// connection is in cr.StateDestroy until the peer has answered its disconnect.
type Stats manager.Stats

// Stats returns the current counts. It also works after Close.
func (a *Adapter) Stats() Stats { return Stats(a.core.Stats()) }

// Connections lists the RC connections and streams that have not been closed, the oldest first.
func (a *Adapter) Connections() []manager.Connection { return a.core.Connections() }

// Close ends the handshakes in progress, closes every listener and endpoint as
// their own Close would, and frees the device with all that is left on it.
// Blocked and later calls fail with net.ErrClosed. Later calls of Close wait for
// the first, and return nil.
//
// If the kernel has not freed a cm_id after 10 s, the error wraps
// os.ErrDeadlineExceeded. The endpoints and the device are freed all the same. The
// cm_ids go in the background, and the event channel after the last of them.
func (a *Adapter) Close() error { return a.core.Close() }
