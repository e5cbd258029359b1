package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
	"weak"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// This file has the steps that a dialer and a listener share. They belong inside run.

// preparer supplies the endpoint of a handshake.
type preparer func(context.Context) (*rc.Prepared, error)

func closePrepared(p *rc.Prepared) {
	if p != nil {
		_ = p.Close() // the failure that led here is the one to report
	}
}

// preparing copies cfg, since the call may outlive its caller.
func preparing[C any](a *adapter, prepare func(*adapter, *C) (*rc.Prepared, error), cfg *C) preparer {
	if cfg != nil {
		cfg = new(*cfg)
	}
	return func(ctx context.Context) (*rc.Prepared, error) {
		return offload(ctx, a, noPeer, func() (*rc.Prepared, error) {
			p, err := prepare(a, cfg)
			if errors.Is(err, uverbs.ErrPortDown) {
				err = cmp.Or(a.host.GIDs.CheckPort(), err) // which has the remedy
			}
			return p, err
		}, closePrepared)
	}
}

func (a *adapter) prepare(cfg *rc.Config) (*rc.Prepared, error) {
	return rc.Prepare(a.host.PD, a.host.Port, cfg)
}

func (a *adapter) prepareStream(cfg *rc.StreamConfig) (*rc.Prepared, error) {
	return rc.PrepareStream(a.host.PD, a.host.Port, cfg)
}

// takenOver has a weak pointer to each endpoint that a caller has given to a dial or an accept.
var takenOver sync.Map

// prepared refuses an endpoint that is not of this adapter. The caller defers
// unused, which closes p unless the preparer has returned it.
//
// One that was given before is left alone: a request that names the QP of a live
// connection makes rdma_cm end that connection as stale.
func (a *adapter) prepared(ctx context.Context, p *rc.Prepared) (_ preparer, unused func()) {
	if p != nil {
		key := weak.Make(p)
		if _, again := takenOver.LoadOrStore(key, nil); again {
			return func(context.Context) (*rc.Prepared, error) {
				return nil, fmt.Errorf("the prepared endpoint was taken over by an earlier call: %w", net.ErrClosed)
			}, func() {}
		}
		runtime.AddCleanup(p, takenOver.Delete, any(key))
	}
	return func(context.Context) (taken *rc.Prepared, err error) {
			if p == nil || p.Device() != a.host.Device || p.Port() != a.host.Port {
				return nil, fmt.Errorf("the endpoint was not prepared on this adapter's PD and port: %w", os.ErrInvalid)
			}
			taken, p = p, nil
			return taken, nil
		}, func() {
			if p == nil {
				return
			}
			_, closed := run(context.Background(), a, func(context.Context) (*rc.Prepared, error) {
				a.cleanUp(ctx, noPeer, func() { closePrepared(p) })
				return nil, nil
			})
			if closed != nil {
				closePrepared(p)
			}
		}
}

func offerRC(p *rc.Prepared, privateData []byte) Offer {
	return Offer{QPN: p.QPN(), MTU: p.MTU(), ReadDepth: p.ReadDepth(), TrafficClass: p.TrafficClass(), PrivateData: privateData}
}

// untilMarked runs steps with a context that also ends when the peer leaves or the
// handshake times out, and then returns that cause.
func untilMarked(ctx context.Context, r *record.Record, steps func(context.Context) error) error {
	live, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	r.OnMark(func() {
		if cause := r.Err(); cause != record.ErrDestroyed { // else the endpoint has the cause
			cancel(cause)
		}
	})
	defer r.OnMark(nil)
	err := steps(live)
	if err != nil && ctx.Err() == nil && live.Err() != nil {
		return context.Cause(live)
	}
	return err
}

// connectRC takes p over and to RTS, and has finish complete the handshake. From
// then on the endpoint ends h.
func (a *adapter) connectRC(ctx context.Context, h Handshake, p *rc.Prepared, local Offer,
	finish func(context.Context, *rc.Endpoint) error,
) (*rc.Endpoint, error) {
	var ep *rc.Endpoint
	c := &connection{Handshake: h}
	remote, err := h.Resolve(local)
	if err == nil {
		err = untilMarked(ctx, h.Record(), func(live context.Context) (err error) {
			// Only the end of ctx leaves the worker behind. Any other failure returns with the QP freed.
			ep, err = offload(ctx, a, remote.Path.GID, func() (*rc.Endpoint, error) {
				if err := live.Err(); err != nil {
					return nil, err
				}
				return a.moveToRTS(c, p, remote)
			}, func(ep *rc.Endpoint) { abort(ep, context.Cause(ctx)) })
			if err != nil {
				return err
			}
			return finish(live, ep)
		})
	}
	if err != nil {
		h.Fail(err)
		a.cleanUp(ctx, remote.Path.GID, func() {
			abort(ep, err)
			closePrepared(p)
			h.Release()
		})
		return nil, err
	}
	a.figures.add(ep, c)
	h.Record().OnDisconnect(ep.NotifyPeerGone)
	a.host.Log.Debug("connected", "peer", ep.RemoteAddr())
	return ep, nil
}

func (a *adapter) moveToRTS(h *connection, p *rc.Prepared, remote Remote) (ep *rc.Endpoint, err error) {
	// A group can close its member before Connect has returned it.
	owned := make(chan struct{})
	defer close(owned)
	peer := rc.Peer{
		Path: remote.Path, PKeyIndex: remote.PKeyIndex, QPN: remote.QPN, MTU: remote.MTU, ReadDepth: remote.ReadDepth,
		SendPSN: remote.SendPSN, RecvPSN: remote.RecvPSN, PathTimeout: remote.PathTimeout,
		KeepAlive: remote.KeepAlive, KeepAliveTimeout: remote.KeepAliveTimeout, Established: h.Record().Established,
		PrivateData: h.PrivateData(), LocalAddr: h.LocalAddr(), RemoteAddr: h.RemoteAddr(),
		OnEnd:     h.End,
		OnFailure: func(cause error) { a.failed(h, cause) },
		OnClose: func() {
			<-owned
			h.Release()
			a.figures.retire(ep, h)
			a.disown(ep)
		},
	}
	ep, err = p.Connect(peer)
	if err == nil {
		a.own(ep)
	}
	return ep, err
}

func abort(ep *rc.Endpoint, cause error) {
	if ep != nil {
		ep.Abort(cause)
		_ = ep.Close() // it has nothing to add to cause
	}
}

// WithUD runs call as an operation of the adapter for u, which it checks. open ends
// when u has closed, and so does call's ctx.
func WithUD[T any](ctx context.Context, of manager.Adapter, u *ud.Endpoint,
	call func(ctx, open context.Context, t Transport) (*T, error),
) (*T, error) {
	a := of.(*adapter)
	return run(ctx, a, func(ctx context.Context) (*T, error) {
		if u == nil || u.Device() != a.host.Device {
			return nil, fmt.Errorf("the UD endpoint is not from this adapter's NewUD: %w", os.ErrInvalid)
		}
		a.mu.Lock()
		own := a.children[u]
		a.mu.Unlock()
		if own != nil {
			open := own.open
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(open, cancel)()
			if made, err := call(ctx, open, a.transport); err == nil || open.Err() == nil {
				return made, err
			}
		}
		return nil, fmt.Errorf("the UD endpoint: %w", net.ErrClosed)
	})
}

func (a *adapter) offerUD(u *ud.Endpoint, privateData []byte) Offer {
	addr := u.LocalAddr()
	offer := Offer{UD: true, QPN: addr.QPN(), QKey: addr.QKey(), MTU: uverbs.MTU(u.MaxPayload()), PrivateData: privateData}
	a.mu.Lock()
	defer a.mu.Unlock()
	if own := a.children[u]; own != nil {
		offer.TrafficClass = own.trafficClass
	}
	return offer
}

// connectUD makes the peer's AH, and has finish complete the handshake. From then
// on u marks the record.
func (a *adapter) connectUD(ctx context.Context, h Handshake, u *ud.Endpoint, local Offer,
	finish func(context.Context) error,
) (peer *ud.Peer, err error) {
	remote, err := h.Resolve(local)
	if err == nil {
		err = untilMarked(ctx, h.Record(), func(ctx context.Context) (err error) {
			peer, err = a.adopt(ctx, h, u, remote, finish)
			return err
		})
	}
	if err != nil {
		h.Fail(err)
		a.cleanUp(ctx, noPeer, h.Release)
		return nil, err
	}
	h.Release()
	return peer, nil
}

// adopt runs u.Adopt on a goroutine of its own, so that it holds its place in
// setup while it makes the AH, and not while finish waits for the peer.
func (a *adapter) adopt(ctx context.Context, h Handshake, u *ud.Endpoint, remote Remote,
	finish func(context.Context) error,
) (peer *ud.Peer, err error) {
	found := ud.Peer{Addr: ud.NewAddr(remote.Path.GID, remote.QPN, remote.QKey).WithLID(remote.Path.LID), PrivateData: h.PrivateData()}
	if remote.QPN == 0 { // the transport could not learn it, so there is nothing to keep
		if err := finish(ctx); err != nil {
			return nil, err
		}
		h.Record().Mark(record.ErrDestroyed)
		return &found, nil
	}
	var adopted *ud.Peer
	steps, finished := make(chan error, 2), make(chan error, 1)
	_, err = offload(ctx, a, remote.Path.GID, func() (_ struct{}, err error) {
		go func() {
			var err error
			adopted, err = u.Adopt((*cr.Record)(h.Record()), found, remote.Path, func() error {
				steps <- nil
				return <-finished
			})
			steps <- err
		}()
		return struct{}{}, <-steps
	}, func(struct{}) { finished <- context.Cause(ctx) })
	if err != nil {
		return nil, err
	}
	finished <- finish(ctx)
	err = <-steps
	return adopted, err
}
