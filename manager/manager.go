// Package manager lets code take any connection manager. The Manager method of
// an adapter of scm, cma or ucm returns it as an [Adapter].
//
//	func serve(ctx context.Context, a manager.Adapter) error {
//		l, err := a.Listen(":7000")
//		...
//	}
//
//	a, err := scm.Open("", nil)
//	...
//	err = serve(ctx, a.Manager())
//
// Each method is that of the same name in the manager's package, which documents
// it. The managers differ in the form of an address, and in how much private data
// they carry and whether they pad it.
package manager

import (
	"context"
	"net"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Adapter is an open device port under any manager. Methods may be added, so a
// type outside this module can implement it only by embedding it.
type Adapter interface {
	Dial(ctx context.Context, address string, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error)
	DialPrepared(ctx context.Context, p *rc.Prepared, address string, privateData []byte) (*rc.Endpoint, error)
	DialStream(ctx context.Context, address string, cfg *rc.StreamConfig) (net.Conn, error)
	DialUD(ctx context.Context, u *ud.Endpoint, address string, privateData []byte) (*ud.Peer, error)
	Listen(address string) (Listener, error)
	ListenStream(address string, cfg *rc.StreamConfig) (net.Listener, error)
	NewUD(cfg *ud.Config) (*ud.Endpoint, error)

	Device() *uverbs.Device
	PD() *uverbs.PD
	Port() int
	DefaultGID() (uverbs.GIDEntry, error)
	Stats() Stats
	Close() error

	sealed
}

// sealed has an unexported method.
type sealed = record.Owner

// Listener yields connection requests.
type Listener interface {
	Next(ctx context.Context) (Request, error)
	Addr() net.Addr
	Close() error
}

// Request is a dialer that waits for one answer.
type Request interface {
	PrivateData() []byte
	RemoteAddr() net.Addr
	IsUD() bool
	Accept(ctx context.Context, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error)
	AcceptPrepared(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error)
	AcceptUD(ctx context.Context, u *ud.Endpoint, privateData []byte) (*ud.Peer, error)
	Reject(privateData []byte) error
}

// Stats holds an adapter's live counts.
type Stats struct {
	_ [0]func()
	// Handshakes counts connections and UD peers by state, and failed handshakes.
	Handshakes cr.Stats
	// Objects counts QPs, AHs and the like, and pinned bytes.
	Objects uverbs.Stats
	// DatagramsDropped sums ud.Stats.Dropped over all endpoints so far.
	DatagramsDropped uint64
}
