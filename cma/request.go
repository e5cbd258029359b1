package cma

import (
	"container/list"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"sync/atomic"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/adapter"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Request is a dialer that waits for an answer. It takes one, within
// [Config.HandshakeTimeout]; one that gets none is refused and leaks nothing.
// It is safe for concurrent use.
//
// An answer of the wrong kind, or with too much private data, fails and leaves
// the request open. Any other failure turns the dialer away.
type Request struct {
	listener    *Listener
	place       *list.Element // in the listener's queue
	id          *id
	route       abi.CMEnds
	privateData []byte

	isUD              bool
	readsIn, readsOut uint8   // RC only: the most that the dialer allows us
	dialer            ud.Addr // UD only; it has no QPN unless the dialer told it

	// settled is set by whoever may answer, to what later answers fail with.
	settled atomic.Pointer[error]
}

// PrivateData returns what the dialer sent, padded with zeros to [MaxRequestData]
// or [MaxUDRequestData]. It belongs to the caller.
func (r *Request) PrivateData() []byte { return slices.Clone(r.privateData) }

// RemoteAddr returns the dialer's *net.TCPAddr, as its request states it.
func (r *Request) RemoteAddr() net.Addr {
	_, remote := r.listener.adapter.addresses(&r.route)
	return remote
}

// IsUD reports whether the request is for [Request.AcceptUD].
func (r *Request) IsUD() bool { return r.isUD }

// Accept makes an endpoint, replies with privateData and waits for the dialer
// to confirm. ctx bounds the handshake, not the connection.
func (r *Request) Accept(ctx context.Context, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error) {
	base := r.listener.adapter.base
	return answer(ctx, r, cr.RC, privateData, MaxReplyData, func(ctx context.Context) (*rc.Endpoint, error) {
		p, err := rc.Prepare(base.PD, base.Port, cfg)
		if err != nil {
			return nil, err
		}
		return r.acceptRC(ctx, p, privateData)
	})
}

// AcceptPrepared is [Request.Accept] for an endpoint that rc.Prepare has made
// ahead of time on the adapter's device and port. It takes p over, even if it fails.
func (r *Request) AcceptPrepared(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error) {
	if p != nil {
		defer p.Close()
	}
	return answer(ctx, r, cr.RC, privateData, MaxReplyData, func(ctx context.Context) (*rc.Endpoint, error) {
		if err := r.listener.adapter.base.CheckPrepared(p); err != nil {
			return nil, err
		}
		return r.acceptRC(ctx, p, privateData)
	})
}

func (r *Request) acceptRC(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error) {
	reply := describeRC(p, privateData)
	reply.ResponderResources = min(reply.ResponderResources, r.readsIn)
	reply.InitiatorDepth = min(reply.InitiatorDepth, r.readsOut)
	conn, err := r.listener.adapter.connectRC(p, r.id, &r.route, r.privateData)
	if err != nil {
		return nil, err
	}
	if err := r.reply(reply); err != nil {
		return conn.establish(err)
	}
	event, err := r.id.next(ctx)
	if err != nil {
		return conn.establish(err)
	}
	switch event.Type {
	case abi.CMEstablished:
	case abi.CMDisconnected:
		defer conn.handle(event) // it has overtaken the confirmation
	case abi.CMRejected:
		err = errPeerLeft
	default:
		err = eventError(event)
	}
	return conn.establish(err)
}

func (r *Request) reply(param *abi.CMConnParam) error {
	r.id.setState(cr.StateAccepted)
	return r.id.answer(func(cm *abi.CM, h abi.CMID) error { return cm.Accept(h, r.id.key, param) })
}

// AcceptUD answers with the address of u. The dialer does not confirm, so it
// succeeds even if the dialer has gone.
//
// rdma_cm does not tell the dialer's QP number. [Adapter.DialUD] adds it, and
// that endpoint becomes a peer of u. For any other dialer the address that is
// returned has QPN 0 and is not valid: reply to where its datagrams come from.
// Such a dialer also cannot be told a Q_Key other than rdma_cm's.
func (r *Request) AcceptUD(ctx context.Context, u *ud.Endpoint, privateData []byte) (*ud.Peer, error) {
	a := r.listener.adapter
	return answer(ctx, r, cr.UD, privateData, MaxUDReplyData, func(context.Context) (*ud.Peer, error) {
		if err := a.base.CheckUD(u); err != nil {
			return nil, err
		}
		field := privateData
		if qkey := u.LocalAddr().QKey(); qkey != abi.CMUDQKey {
			var fits bool
			if field, fits = withTrailer(privateData, MaxUDReplyData, u.LocalAddr()); !fits || !r.dialer.IsValid() {
				return nil, fmt.Errorf("the Q_Key %#x needs a dialer of this package, and %d free bytes of private data each way: %w",
					qkey, trailerSize, os.ErrInvalid)
			}
		}
		source, err := a.base.GIDs.Pick(route.Want{Local: r.route.Local.AddrPort().Addr(), Peer: r.dialer.GID()})
		if err != nil {
			return nil, err
		}
		found := ud.Peer{Addr: r.dialer, PrivateData: r.privateData}
		path := uverbs.Path{GIDIndex: source.Index}
		peer, err := a.adoptUD(u, r.id, found, path, func() error { return r.reply(describeUD(u, field)) })
		if err != nil {
			return nil, err
		}
		if r.id.destroy(nil); !r.dialer.IsValid() {
			u.Forget(r.dialer)
		}
		return peer, nil
	})
}

// Reject turns the dialer away, who finds privateData in a [RejectError]. It
// fails with os.ErrDeadlineExceeded while a cm_id of the adapter is stuck in the
// kernel, and the message may then still go.
func (r *Request) Reject(privateData []byte) error {
	limit := MaxRejectData
	if r.isUD {
		limit = MaxUDReplyData
	}
	err := r.claim(r.kind(), privateData, limit)
	if err == nil {
		err = r.id.reject(privateData, errRejected)
	}
	return r.opError("reject", err)
}

// answer runs accept, and refuses the dialer if that fails.
func answer[T any](ctx context.Context, r *Request, kind cr.QPType, privateData []byte, limit int,
	accept func(context.Context) (*T, error),
) (*T, error) {
	if err := r.claim(kind, privateData, limit); err != nil {
		return nil, r.opError("accept", err)
	}
	made, err := adapter.Do(ctx, r.listener.adapter.base, accept)
	if err != nil {
		r.id.refuse(err)
	}
	return made, r.opError("accept", err)
}

func (r *Request) kind() cr.QPType {
	if r.isUD {
		return cr.UD
	}
	return cr.RC
}

// claim checks an answer, and takes the right to give it.
func (r *Request) claim(kind cr.QPType, privateData []byte, limit int) error {
	if err := adapter.CheckAnswer(r.kind(), kind, privateData, limit); err != nil {
		return err
	}
	if !r.settled.CompareAndSwap(nil, &errAnswered) {
		return *r.settled.Load()
	}
	return nil
}

// expire ends the handshake, answered or not.
func (r *Request) expire() {
	r.id.fail(timedOut("the dialer's confirmation"))
	r.id.channel.later(func() { r.drop(errUnanswered) })
}

// drop refuses the request, unless it has been answered.
func (r *Request) drop(why error) {
	if r.settled.CompareAndSwap(nil, &why) {
		r.listener.withdraw(r)
		r.id.refuse(why)
	}
}

func (r *Request) opError(call string, err error) error {
	if err == nil {
		return nil
	}
	return opError(fmt.Sprintf("%s %v", call, r.RemoteAddr()), err)
}
