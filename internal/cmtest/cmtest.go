// Package cmtest lets one test run against every connection manager.
package cmtest

import (
	"context"
	"log/slog"
	"net"
	"testing"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Manager is a row of the table.
type Manager struct {
	Name string
	Open func(device string, opts Options) (Adapter, error)
}

// Managers is the table. Each manager's file adds its row.
var Managers []Manager

// Options is what the managers' configurations have in common.
type Options struct {
	HandshakeTimeout time.Duration
	Logger           *slog.Logger
}

// Stats is what the managers' counts have in common.
type Stats struct {
	Handshakes       cr.Stats
	Objects          uverbs.Stats
	DatagramsDropped uint64
}

// Adapter is a manager's adapter.
type Adapter interface {
	Listen(address string) (Listener, error)
	ListenStream(address string, cfg *rc.StreamConfig) (net.Listener, error)
	Dial(ctx context.Context, address string, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error)
	DialPrepared(ctx context.Context, p *rc.Prepared, address string, privateData []byte) (*rc.Endpoint, error)
	DialStream(ctx context.Context, address string, cfg *rc.StreamConfig) (net.Conn, error)
	DialUD(ctx context.Context, u *ud.Endpoint, address string, privateData []byte) (*ud.Peer, error)
	NewUD(cfg *ud.Config) (*ud.Endpoint, error)
	Device() *uverbs.Device
	PD() *uverbs.PD
	Port() int
	Stats() Stats
	Close() error
}

// Listener is a manager's listener.
type Listener interface {
	Next(ctx context.Context) (Request, error)
	Addr() net.Addr
	Close() error
}

// Request is a manager's request.
type Request interface {
	PrivateData() []byte
	RemoteAddr() net.Addr
	IsUD() bool
	Accept(ctx context.Context, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error)
	AcceptPrepared(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error)
	AcceptUD(ctx context.Context, u *ud.Endpoint, privateData []byte) (*ud.Peer, error)
	Reject(privateData []byte) error
}

type concreteListener[R Request] interface {
	Next(ctx context.Context) (R, error)
	Addr() net.Addr
	Close() error
}

type listener[R Request] struct{ concreteListener[R] }

func (l listener[R]) Next(ctx context.Context) (Request, error) {
	req, err := l.concreteListener.Next(ctx)
	if err != nil {
		return nil, err
	}
	return req, nil
}

func wrapListener[R Request](l concreteListener[R], err error) (Listener, error) {
	if err != nil {
		return nil, err
	}
	return listener[R]{l}, nil
}

// Each runs test as a subtest for each manager, under the leak check.
func Each(t *testing.T, test func(t *testing.T, m Manager)) {
	for _, m := range Managers {
		t.Run(m.Name, func(t *testing.T) {
			rxe.CheckLeaks(t)
			test(t, m)
		})
	}
}

// Named returns the manager of that name, as a role process needs to.
func Named(name string) Manager {
	for _, m := range Managers {
		if m.Name == name {
			return m
		}
	}
	panic("no connection manager is named " + name)
}
