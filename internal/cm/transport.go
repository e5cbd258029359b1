// Package cm is the connection manager, written once: Adapter, Listener, Request
// and the stream listener. It makes endpoints, connects them and owns them. A
// [Transport] carries the handshake's messages, and packages scm, cma and ucm are
// one transport each.
//
// It and its package route are the only internal packages that import public ones.
package cm

import (
	"context"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/uverbs"
)

// Manager describes a transport.
type Manager struct {
	// Name starts every error.
	Name string
	// The most private data that each message carries. A UD rejection has
	// UDReplyData.
	RequestData, ReplyData, RejectData, UDRequestData, UDReplyData int
	// QKey is the default of UD endpoints.
	QKey uint32
	// Probe has Dial prove the RDMA path between the reply and the confirmation.
	Probe bool
	// Start makes an adapter's transport.
	Start func(*Host) (Transport, error)
}

// Host is what an adapter lends its transport. It outlives Transport.Close.
type Host struct {
	// Config has its defaults filled in.
	Config Config
	Device *uverbs.Device
	PD     *uverbs.PD
	Port   int
	GIDs   *route.Picker
	Log    *slog.Logger
	// Poller reaps Records, and runs their timers.
	Poller  *cr.Poller
	Records *record.Table
	// AbortUD fails the adapter's UD endpoints. It can block.
	AbortUD func(cause error)
	// DefaultPKeyIndex, if Start sets it, serves while Config.PKey is zero.
	DefaultPKeyIndex func() uint16

	pkey atomic.Pointer[foundPKey]
}

// Transport carries handshakes. Its methods are called concurrently.
type Transport interface {
	// Dial sends a request, and returns when the reply is in and the record is in
	// RTUPending. It applies Config.HandshakeTimeout, which runs until Confirm. On
	// error the record is marked. A refusal is a *cr.RejectError.
	Dial(ctx context.Context, address string, local Offer) (Handshake, error)
	// Listen binds address. ctx bounds only the call.
	Listen(ctx context.Context, address string) (Binding, error)
	// Close is called once, when every call has returned and every endpoint and
	// Binding is closed. The poller still runs, and reaps what is left afterwards.
	Close() error
}

// DeviceWatcher is a Transport that can hear of the device's removal only once the
// port has an address. NewUD asks it to try again.
type DeviceWatcher interface{ WatchDevice() }

// Binding is an address that a transport listens on.
type Binding interface {
	// Next returns a request whose record is in AcceptingData. It fails only with
	// ctx's error, or one that wraps net.ErrClosed.
	Next(ctx context.Context) (Handshake, error)
	Addr() net.Addr
	// Close refuses or drops the requests that Next has not returned. It is
	// idempotent, and a second call waits for the first.
	Close() error
}

// Offer is what this side tells the peer of its queue pair. A transport does not
// keep PrivateData after the call.
type Offer struct {
	UD           bool
	QPN          uint32
	QKey         uint32 // UD only
	MTU          uverbs.MTU
	ReadDepth    int   // RC only
	TrafficClass uint8 // rdma_cm derives the path's service level from it
	PrivateData  []byte
}

// Remote is the peer's queue pair, and the way to it.
type Remote struct {
	// Path has the peer's GID and LID, and the index of the source GID.
	Path uverbs.Path
	QPN  uint32
	QKey uint32 // UD only

	// RC only. The endpoint takes the smaller of these and its own.
	MTU              uverbs.MTU
	ReadDepth        int
	SendPSN, RecvPSN uint32
	PKeyIndex        uint16
	PathTimeout      time.Duration
	// These are rc.Peer's, for a transport that would not notice that the peer's
	// host is gone.
	KeepAlive, KeepAliveTimeout time.Duration
}

// Handshake is one exchange with a peer, and then the connection that it made.
//
// A dialer calls Resolve and Confirm; a listener Resolve and Accept, or Reject. If
// any step fails, it calls Fail, after which Release is optional. The transport reports the peer's
// leaving by Record.Mark during the handshake, and by Record.Disconnect after it.
//
// A connected RC handshake ends with End and Release. A connected UD handshake
// gets Release at once, and its record is then the UD endpoint's to mark.
type Handshake interface {
	// Record's OnMark belongs to this package until the handshake is complete.
	Record() *record.Record
	LocalAddr() net.Addr
	RemoteAddr() net.Addr
	IsUD() bool
	// PrivateData returns what the peer sent, which nobody may change.
	PrivateData() []byte

	// Resolve returns the peer's queue pair. A listener chooses its source GID here.
	Resolve(local Offer) (Remote, error)
	// Confirm tells the listener that the dialer's queue pair is ready, and moves
	// the record to Connected.
	Confirm() error
	// Accept replies, and waits until the record is in Connected. The reply states
	// the smaller of the two MTUs.
	Accept(ctx context.Context, local Offer) error
	// Reject turns the request down for the application, and marks the record.
	Reject(privateData []byte) error

	// Fail marks the record with cause, and refuses a request that has had no
	// answer. It does not block, and is harmless in any state.
	Fail(cause error)
	// End tells the peer that the queue pair is gone, in good order if clean. It
	// does not wait for the peer or the poller, and is harmless after Fail. If it
	// marks the record, the cause is record.ErrDestroyed.
	End(clean bool)
	// Release is the last call. It may wait, for a bounded time, for what the
	// transport still frees, and is harmless if repeated.
	Release()
}
