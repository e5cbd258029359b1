package ucm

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
	// GIDIndex fixes the GID that the adapter dials from and tells dialers of, as
	// in new(0). By default one is chosen at each handshake: RoCE v2, of the route's
	// or the peer's family and scope. A request is answered from the GID it came to.
	GIDIndex *int
	// ServiceLevel, from 0 to 15, is that of all that this side sends by RDMA. On
	// RoCE a NIC takes the VLAN priority from it.
	ServiceLevel uint8
	// PKey names the InfiniBand partition, as in 0x8001, and must be the peer's too.
	// The top bit is ignored, and full membership is used if the port has it. The
	// default is the first in the port's table.
	PKey uint16
	// CommandRoute is the way that commands take to the kernel.
	CommandRoute uverbs.CommandRoute
	// HandshakeTimeout bounds a handshake, with its look-up and the wait for the
	// application's answer. The default is 20 s.
	HandshakeTimeout time.Duration
	// KeepAlive is how soon an idle connection fails once its peer has crashed or
	// cannot be reached. It sends an empty RDMA write twice in that time. The
	// default is 30 s, and a negative value is for ever.
	KeepAlive time.Duration
	// MaxPending caps the requests that wait for each listener's Next. Further ones
	// are dropped, and their dialers repeat them. Peers share the places evenly.
	// The default is 1024.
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
		Port: cfg.Port, GIDIndex: cfg.GIDIndex, ServiceLevel: cfg.ServiceLevel, PKey: cfg.PKey, CommandRoute: cfg.CommandRoute,
		HandshakeTimeout: cfg.HandshakeTimeout, KeepAlive: cfg.KeepAlive, MaxPending: cfg.MaxPending, Logger: cfg.Logger,
	}
}

// Adapter is an open device port with its handshake QP and its poller. It owns the
// listeners and endpoints made from it, and is safe for concurrent use.
type Adapter struct {
	core      manager.Adapter
	transport *transport
}

// Open opens the named device. An empty name means the only usable one; if
// there are several, the error lists them.
func Open(device string, cfg *Config) (*Adapter, error) {
	t := new(transport)
	return t.wrap(t.description().Open(device, cfg.core()))
}

// OpenFor opens the device that the route to address leaves by. If that route
// has no device, as for localhost, the only usable one serves. For a literal
// address on InfiniBand it takes the first active port with that subnet prefix.
func OpenFor(ctx context.Context, address string, cfg *Config) (*Adapter, error) {
	t := new(transport)
	return t.wrap(openFor(ctx, t.description(), address, cfg.core()))
}

func (t *transport) wrap(core manager.Adapter, err error) (*Adapter, error) {
	if err != nil {
		return nil, err
	}
	return &Adapter{core, t}, nil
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
// a peer calls for another.
func (a *Adapter) DefaultGID() (uverbs.GIDEntry, error) { return a.core.DefaultGID() }

// NewUD makes an endpoint for datagrams. [Adapter.DialUD] and
// [Request.AcceptUD] find its peers.
func (a *Adapter) NewUD(cfg *ud.Config) (*ud.Endpoint, error) { return a.core.NewUD(cfg) }

// Dial connects to the listener at address, which is host:port or the literal
// form, and proves the RDMA path before it returns. ctx bounds the handshake, not
// the connection.
//
// A refusal gives a *[RejectError], a port with no listener syscall.ECONNREFUSED,
// and [Config.HandshakeTimeout] os.ErrDeadlineExceeded.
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
// makes it a peer of u.
func (a *Adapter) DialUD(ctx context.Context, u *ud.Endpoint, address string, privateData []byte) (*ud.Peer, error) {
	return a.core.DialUD(ctx, u, address, privateData)
}

// Stats holds an adapter's live counts. Its Objects include the handshake QP, with
// one CQ, one MR, and an AH for each host that it has sent to. A host has two for a
// moment when its AH is made again, as it is after eight datagrams without an answer.
type Stats struct {
	_ [0]func()
	manager.Stats
	// HandshakeMessagesDropped counts datagrams for the handshake QP that were malformed,
	// were for no connection of their sender's, or were requests beyond
	// [Config.MaxPending]. The device does not tell of those that found its queue full.
	HandshakeMessagesDropped uint64
	// HandshakeMessagesRepeated counts the handshake messages that were sent again.
	HandshakeMessagesRepeated uint64
	// QueriesDropped counts datagrams for the listeners' UDP ports that were no look-up.
	QueriesDropped uint64
	// TimeWait counts the ended handshakes that are remembered, so that a late copy
	// of a request is not taken for a new one.
	TimeWait int
}

// Stats returns the current counts. It also works after Close.
func (a *Adapter) Stats() Stats {
	s := a.transport.stats()
	return Stats{
		Stats: a.core.Stats(), HandshakeMessagesDropped: s.Dropped, HandshakeMessagesRepeated: s.Repeated,
		QueriesDropped: a.transport.badQueries.Load(), TimeWait: s.Remembered,
	}
}

// Connections lists the RC connections and streams that have not been closed, the oldest first.
func (a *Adapter) Connections() []manager.Connection { return a.core.Connections() }

// Close ends the handshakes in progress, closes every listener and endpoint as
// their own Close would, and frees the device with all that is left on it. It
// waits for the peers to acknowledge the closes, until none has for 1.5 s.
// Blocked and later calls fail with net.ErrClosed. Later calls of Close wait for
// the first, and return nil.
func (a *Adapter) Close() error { return a.core.Close() }
