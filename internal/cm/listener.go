package cm

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
)

// listener implements manager.Listener.
type listener struct {
	record.Ref
	Binding
	adapter *adapter
}

func (a *adapter) Listen(address string) (manager.Listener, error) {
	l, err := run(context.Background(), a, func(ctx context.Context) (manager.Listener, error) {
		binding, err := a.transport.Listen(ctx, address)
		if err != nil {
			return nil, err
		}
		l := &listener{a.Ref, binding, a}
		a.own(l)
		return l, nil
	})
	return l, a.manager.describe(err, "listen on ", address)
}

func (l *listener) Next(ctx context.Context) (manager.Request, error) {
	h, err := l.Binding.Next(ctx)
	if err != nil {
		return nil, l.adapter.manager.describe(err, "next request")
	}
	return &request{Ref: l.adapter.Ref, adapter: l.adapter, h: h}, nil
}

func (l *listener) Close() error {
	defer l.adapter.disown(l)
	return l.adapter.manager.describe(l.Binding.Close(), "close a listener")
}

// request implements manager.Request.
type request struct {
	record.Ref
	adapter  *adapter
	h        Handshake
	answered atomic.Bool
}

func (r *request) PrivateData() []byte  { return bytes.Clone(r.h.PrivateData()) }
func (r *request) RemoteAddr() net.Addr { return r.h.RemoteAddr() }
func (r *request) IsUD() bool           { return r.h.IsUD() }

func (r *request) Accept(ctx context.Context, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error) {
	return r.accept(ctx, preparing(r.adapter, (*adapter).prepare, cfg), privateData)
}

func (r *request) AcceptPrepared(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error) {
	take, unused := r.adapter.prepared(ctx, p)
	defer unused()
	return r.accept(ctx, take, privateData)
}

func (r *request) accept(ctx context.Context, prepare preparer, privateData []byte) (*rc.Endpoint, error) {
	return answer(ctx, r, false, privateData, r.adapter.manager.ReplyData, func(ctx context.Context) (*rc.Endpoint, error) {
		p, err := prepare(ctx)
		if err != nil {
			return nil, err
		}
		local := offerRC(p, privateData)
		return r.adapter.connectRC(ctx, r.h, p, local, func(ctx context.Context, _ *rc.Endpoint) error { return r.h.Accept(ctx, local) })
	})
}

func (r *request) AcceptUD(ctx context.Context, u *ud.Endpoint, privateData []byte) (*ud.Peer, error) {
	a := r.adapter
	return answer(ctx, r, true, privateData, a.manager.UDReplyData, func(ctx context.Context) (*ud.Peer, error) {
		return WithUD(ctx, a, u, func(ctx, _ context.Context, _ Transport) (*ud.Peer, error) {
			local := a.offerUD(u, privateData)
			return a.connectUD(ctx, r.h, u, local, func(ctx context.Context) error { return r.h.Accept(ctx, local) })
		})
	})
}

func (r *request) Reject(privateData []byte) error {
	m := r.adapter.manager
	limit := m.RejectData
	if r.IsUD() {
		limit = m.UDReplyData
	}
	err := r.claim(r.IsUD(), privateData, limit)
	if err == nil {
		err = r.h.Reject(privateData)
	}
	return m.describe(err, "reject ", r.RemoteAddr())
}

// answer runs accept, and refuses the dialer if that fails.
func answer[T any](ctx context.Context, r *request, isUD bool, privateData []byte, limit int,
	accept func(context.Context) (*T, error),
) (made *T, err error) {
	err = r.claim(isUD, privateData, limit)
	if err == nil {
		made, err = run(ctx, r.adapter, func(ctx context.Context) (*T, error) {
			if err := r.h.Record().Err(); err != nil {
				return nil, err
			}
			return accept(ctx)
		})
		if err == nil {
			return made, nil
		}
		r.h.Fail(err)
	}
	return nil, r.adapter.manager.describe(err, "accept ", r.RemoteAddr())
}

// claim checks an answer, and takes the right to give it.
func (r *request) claim(isUD bool, privateData []byte, limit int) error {
	var err error
	switch {
	case isUD && !r.IsUD():
		err = fmt.Errorf("the request is for RC, not UD; see IsUD: %w", os.ErrInvalid)
	case !isUD && r.IsUD():
		err = fmt.Errorf("the request is for UD, not RC; see IsUD: %w", os.ErrInvalid)
	}
	err = cmp.Or(err, checkPrivateData(privateData, limit))
	if err == nil && r.answered.Swap(true) {
		return fmt.Errorf("the request has been answered: %w", net.ErrClosed)
	}
	return err
}
