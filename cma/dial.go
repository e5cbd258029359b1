package cma

import (
	"bytes"
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/adapter"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
)

// Dial connects to the listener at address. The handshake itself proves the RDMA
// path, so no probe is sent. ctx bounds the handshake, not the connection. A
// refusal gives a *[RejectError], a port with no listener ECONNREFUSED, and
// [Config.HandshakeTimeout] os.ErrDeadlineExceeded.
//
// localhost stands for the address of [Adapter.DefaultGID]. The endpoint's
// private data is padded to [MaxReplyData].
func (a *Adapter) Dial(ctx context.Context, address string, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error) {
	ep, err := a.base.Dial(ctx, cfg, func(ctx context.Context, p *rc.Prepared) (*rc.Endpoint, error) {
		return a.dialRC(ctx, p, address, privateData)
	})
	return ep, dialError(address, err)
}

// DialPrepared is [Adapter.Dial] for an endpoint that rc.Prepare has made ahead
// of time on the adapter's device and port. It takes p over, even if it fails.
func (a *Adapter) DialPrepared(ctx context.Context, p *rc.Prepared, address string, privateData []byte) (*rc.Endpoint, error) {
	ep, err := a.base.DialPrepared(ctx, p, func(ctx context.Context, p *rc.Prepared) (*rc.Endpoint, error) {
		return a.dialRC(ctx, p, address, privateData)
	})
	return ep, dialError(address, err)
}

// DialStream connects to an [Adapter.ListenStream] at address. The result is an
// *rc.Conn.
func (a *Adapter) DialStream(ctx context.Context, address string, cfg *rc.StreamConfig) (net.Conn, error) {
	conn, err := a.base.DialStream(ctx, cfg, func(ctx context.Context, p *rc.Prepared) (*rc.Endpoint, error) {
		return a.dialRC(ctx, p, address, nil)
	})
	if err != nil {
		return nil, adapter.NetError("dial", dialError(address, err))
	}
	return conn, nil
}

// DialUD finds the UD endpoint that the listener at address answers with, and
// makes it a peer of u. The peer's private data is padded to [MaxUDReplyData].
//
// If privateData leaves the last 12 of [MaxUDRequestData] bytes free, they tell
// a listener of this package the address of u. Others see them in the padding.
func (a *Adapter) DialUD(ctx context.Context, u *ud.Endpoint, address string, privateData []byte) (*ud.Peer, error) {
	peer, err := a.base.DialUD(ctx, u, func(ctx context.Context) (*ud.Peer, error) {
		if err := adapter.CheckPrivateData(privateData, MaxUDRequestData); err != nil {
			return nil, err
		}
		field, _ := withTrailer(privateData, MaxUDRequestData, u.LocalAddr())
		c, err := a.request(ctx, abi.PortSpaceUDP, address, describeUD(u, field))
		if err != nil {
			return nil, err
		}
		told := &c.reply.UD
		found := ud.Peer{PrivateData: bytes.Clone(told.Private.Bytes())}
		found.Addr = takeTrailer(found.PrivateData, ud.NewAddr(told.Path.DGID, told.QPN, told.QKey).WithLID(told.Path.DLID))
		peer, err := a.adoptUD(u, c.id, found, pathOf(&told.Path), nil)
		c.destroy(err)
		return peer, err
	})
	return peer, dialError(address, err)
}

func dialError(address string, err error) error {
	if err == nil {
		return nil
	}
	return opError("dial "+address, err)
}

// dialRC takes p over.
func (a *Adapter) dialRC(ctx context.Context, p *rc.Prepared, address string, privateData []byte) (*rc.Endpoint, error) {
	defer p.Close()
	if err := adapter.CheckPrivateData(privateData, MaxRequestData); err != nil {
		return nil, err
	}
	c, err := a.request(ctx, abi.PortSpaceTCP, address, describeRC(p, privateData))
	if err != nil {
		return nil, err
	}
	conn, err := a.connectRC(p, c.id, &c.route, c.reply.Conn().Private.Bytes())
	if err != nil {
		c.refuse(err)
		return nil, err
	}
	return conn.establish(c.answer((*abi.CM).Establish))
}

// request sends ours to each address of a name until one replies. The caller
// must destroy the cm_id.
func (a *Adapter) request(ctx context.Context, space abi.PortSpace, address string, ours *abi.CMConnParam) (*call, error) {
	return adapter.TryEach(ctx, address, func(addr netip.AddrPort) (*call, error) {
		return a.reach(ctx, attempt{space: space, request: ours, deadline: time.Now().Add(a.cfg.HandshakeTimeout)}, addr)
	})
}
