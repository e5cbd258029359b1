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
//
// Methods may be added to the interfaces, so a type outside this module can
// implement one only by embedding it.
package manager

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Adapter is an open device port under any manager.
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
	Connections() []Connection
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

	sealed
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

	sealed
}

// Stats holds an adapter's live counts, and totals that outlive its connections.
type Stats struct {
	_ [0]func()
	// Handshakes counts connections and UD peers by state, and failed handshakes.
	Handshakes cr.Stats
	// Objects counts QPs, AHs and the like, and pinned bytes.
	Objects uverbs.Stats
	// DatagramsDropped sums ud.Stats.Dropped over all endpoints so far.
	DatagramsDropped uint64

	// Connections counts the RC connections and streams so far, and ConnectionsFailed
	// those of them that did not close in good order.
	Connections, ConnectionsFailed uint64
	// RC and UD sum the counts of all endpoints and streams so far.
	RC rc.Stats
	UD ud.Stats
}

// Connection describes an RC connection or a stream that has not been closed yet.
type Connection struct {
	_ [0]func()
	// Local and Remote are the text of its LocalAddr and RemoteAddr.
	Local, Remote string
	Age           time.Duration
	State         State
	// Err is why it has failed, or empty.
	Err string `json:",omitempty"`

	// The path leads from a device's port and the GID at an index of its table to
	// the peer's GID and LID. Either of those is zero if the path does not use it.
	Device         string
	Port, GIDIndex int
	RemoteGID      netip.Addr
	RemoteLID      uint16
	MTU            uverbs.MTU
	QPN, RemoteQPN uint32

	Stats rc.Stats
}

// State is where a [Connection] stands.
type State string

// In any state but StateOpen, a connection only waits for its Close.
const (
	StateOpen         State = "open"
	StateDisconnected State = "disconnected"
	StateFailed       State = "failed"
)
