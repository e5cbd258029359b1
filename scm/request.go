package scm

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync/atomic"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/adapter"
	"github.com/purerdma/purerdma/internal/route"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Request is a dialer that waits for an answer. It takes one, within
// [Config.HandshakeTimeout]; one that gets none is dropped and leaks nothing.
// It is safe for concurrent use.
//
// An answer of the wrong kind, or with too much private data, fails and leaves
// the request open. Any other failure turns the dialer away.
type Request struct {
	adapter  *Adapter
	record   *cr.Record
	told     cr.Message
	answered atomic.Bool
}

// PrivateData returns what the dialer sent. It belongs to the caller.
func (r *Request) PrivateData() []byte { return slices.Clone(r.told.PrivateData) }

// RemoteAddr returns the dialer's *net.TCPAddr.
func (r *Request) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(r.record.RemoteAddr()) }

// IsUD reports whether the request is for [Request.AcceptUD].
func (r *Request) IsUD() bool { return r.told.Type == cr.UD }

// Accept makes an endpoint, replies with privateData and waits for the dialer
// to confirm. ctx bounds the handshake, not the connection.
func (r *Request) Accept(ctx context.Context, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error) {
	base := r.adapter.base
	return answer(ctx, r, cr.RC, privateData, func(ctx context.Context, source uverbs.GIDEntry) (*rc.Endpoint, error) {
		p, err := rc.Prepare(base.PD, base.Port, cfg)
		if err != nil {
			return nil, err
		}
		return r.acceptRC(ctx, p, source, privateData)
	})
}

// AcceptPrepared is [Request.Accept] for an endpoint that rc.Prepare has made
// ahead of time on the adapter's device and port. It takes p over, even if it fails.
func (r *Request) AcceptPrepared(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error) {
	if p != nil {
		defer p.Close()
	}
	return answer(ctx, r, cr.RC, privateData, func(ctx context.Context, source uverbs.GIDEntry) (*rc.Endpoint, error) {
		if err := r.adapter.base.CheckPrepared(p); err != nil {
			return nil, err
		}
		return r.acceptRC(ctx, p, source, privateData)
	})
}

func (r *Request) acceptRC(ctx context.Context, p *rc.Prepared, source uverbs.GIDEntry, privateData []byte) (*rc.Endpoint, error) {
	reply := r.adapter.describeRC(p, privateData)
	reply.GID, reply.MTU = source.GID, min(reply.MTU, r.told.MTU)
	ep, err := r.adapter.connectRC(p, r.record, source.Index)
	if err != nil {
		return nil, err
	}
	return r.adapter.establish(ep, r.record, r.record.Accept(ctx, reply))
}

// AcceptUD answers with the address of u, and makes the dialer's endpoint a peer
// of it. The TCP connection is closed by the time it returns.
func (r *Request) AcceptUD(ctx context.Context, u *ud.Endpoint, privateData []byte) (*ud.Peer, error) {
	return answer(ctx, r, cr.UD, privateData, func(ctx context.Context, source uverbs.GIDEntry) (*ud.Peer, error) {
		if err := r.adapter.base.CheckUD(u); err != nil {
			return nil, err
		}
		reply := r.adapter.describeUD(u, privateData)
		reply.GID, reply.MTU = source.GID, min(reply.MTU, r.told.MTU)
		path := uverbs.Path{GIDIndex: source.Index}
		return u.Adopt(r.record, foundUD(u, r.record), path, func() error { return r.record.Accept(ctx, reply) })
	})
}

// Reject turns the dialer away, who finds privateData in a [RejectError].
func (r *Request) Reject(privateData []byte) error {
	err := r.claim(r.told.Type, privateData)
	if err == nil {
		err = r.record.Reject(privateData)
	}
	return r.opError("reject", err)
}

// answer runs accept with a source GID that reaches the dialer's.
func answer[T any](ctx context.Context, r *Request, kind cr.QPType, privateData []byte,
	accept func(context.Context, uverbs.GIDEntry) (*T, error),
) (*T, error) {
	if err := r.claim(kind, privateData); err != nil {
		return nil, r.opError("accept", err)
	}
	base := r.adapter.base
	made, err := adapter.Do(ctx, base, func(ctx context.Context) (*T, error) {
		if err := r.record.Err(); err != nil {
			return nil, err
		}
		source, err := base.GIDs.Pick(route.Want{Local: r.record.LocalAddr().Addr(), Peer: r.told.GID})
		if err != nil {
			return nil, err
		}
		return accept(ctx, source)
	})
	if err != nil {
		_ = r.record.Refuse() // unless the reply has gone out
		r.record.Destroy()
	}
	return made, r.opError("accept", err)
}

// claim checks an answer, and takes the right to give it.
func (r *Request) claim(kind cr.QPType, privateData []byte) error {
	if err := adapter.CheckAnswer(r.told.Type, kind, privateData, MaxPrivateData); err != nil {
		return err
	}
	if r.answered.Swap(true) {
		return fmt.Errorf("the request has been answered: %w", net.ErrClosed)
	}
	return nil
}

func (r *Request) opError(call string, err error) error {
	if err == nil {
		return nil
	}
	return opError(fmt.Sprintf("%s %v", call, r.record.RemoteAddr()), err)
}
