package main

import (
	"context"
	"net"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

var managerNames = []string{"scm", "cma"}

// adapter is an open connection manager of either kind.
type adapter struct {
	dialer
	listen func(address string) (*listener, error)
}

type dialer interface {
	Dial(ctx context.Context, address string, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error)
	DialPrepared(ctx context.Context, p *rc.Prepared, address string, privateData []byte) (*rc.Endpoint, error)
	DialUD(ctx context.Context, u *ud.Endpoint, address string, privateData []byte) (*ud.Peer, error)
	NewUD(cfg *ud.Config) (*ud.Endpoint, error)
	DefaultGID() (uverbs.GIDEntry, error)
	Device() *uverbs.Device
	PD() *uverbs.PD
	Port() int
	Close() error
}

// listener is closed with its adapter.
type listener struct {
	addr net.Addr
	next func(context.Context) (request, error)
}

type request interface {
	PrivateData() []byte
	RemoteAddr() net.Addr
	IsUD() bool
	Accept(ctx context.Context, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error)
	AcceptPrepared(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error)
	AcceptUD(ctx context.Context, u *ud.Endpoint, privateData []byte) (*ud.Peer, error)
	Reject(privateData []byte) error
}

// open opens the device that the options name or, for a client, imply.
func open(ctx context.Context, o *options) (*adapter, error) {
	if o.manager == "cma" {
		return openWith(ctx, o, cma.Open, cma.OpenFor, &cma.Config{Port: o.devicePort, GIDIndex: o.gidIndex, Logger: o.logger})
	}
	return openWith(ctx, o, scm.Open, scm.OpenFor, &scm.Config{Port: o.devicePort, GIDIndex: o.gidIndex, Logger: o.logger})
}

func openWith[Config any, R request, L interface {
	Next(context.Context) (R, error)
	Addr() net.Addr
}, A interface {
	dialer
	Listen(string) (L, error)
}](ctx context.Context, o *options, byName func(string, Config) (A, error),
	byRoute func(context.Context, string, Config) (A, error), cfg Config,
) (_ *adapter, err error) {
	var a A
	if o.device == "" && o.host != "" {
		a, err = byRoute(ctx, o.address(), cfg)
	} else {
		a, err = byName(o.device, cfg)
	}
	if err != nil {
		return nil, err
	}
	return &adapter{a, func(address string) (*listener, error) {
		l, err := a.Listen(address)
		if err != nil {
			return nil, err
		}
		return &listener{l.Addr(), func(ctx context.Context) (request, error) { return l.Next(ctx) }}, nil
	}}, nil
}
