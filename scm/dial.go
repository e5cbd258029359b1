package scm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/adapter"
	"github.com/purerdma/purerdma/internal/route"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Dial connects to the listener at address, and proves the RDMA path before it
// returns. ctx bounds the handshake, not the connection.
//
// A refusal gives a *[RejectError], [Config.HandshakeTimeout] os.ErrDeadlineExceeded,
// a listener that hangs up cr.ErrNoReply, and one that is not scm cr.ErrProtocol.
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
// makes it a peer of u. The TCP connection is closed by the time it returns.
func (a *Adapter) DialUD(ctx context.Context, u *ud.Endpoint, address string, privateData []byte) (*ud.Peer, error) {
	peer, err := a.base.DialUD(ctx, u, func(ctx context.Context) (*ud.Peer, error) {
		record, source, err := a.request(ctx, address, a.describeUD(u, privateData))
		if err != nil {
			return nil, err
		}
		peer, err := u.Adopt(record, foundUD(u, record), uverbs.Path{GIDIndex: source.Index}, record.Confirm)
		if err != nil {
			record.Destroy()
		}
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
	record, source, err := a.request(ctx, address, a.describeRC(p, privateData))
	if err != nil {
		return nil, err
	}
	ep, err := a.connectRC(p, record, source.Index)
	if err != nil {
		record.Destroy()
		return nil, err
	}
	// Nobody will answer the probe once the listener has left.
	err = record.Attach(func() {
		if left := record.Err(); !errors.Is(left, net.ErrClosed) {
			go ep.Abort(left)
		}
	})
	if err == nil {
		err = ep.Probe(ctx)
	}
	if err == nil {
		err = record.Confirm()
	} else if left := record.Err(); left != nil && !errors.Is(left, net.ErrClosed) && ctx.Err() == nil {
		err = left // the path is silent because the listener has gone
	}
	return a.establish(ep, record, err)
}

// request sends ours with a source GID chosen for the route, and returns the
// record once a reply is in that this GID can reach.
func (a *Adapter) request(ctx context.Context, address string, ours cr.Message) (*cr.Record, uverbs.GIDEntry, error) {
	var source uverbs.GIDEntry
	if err := adapter.CheckPrivateData(ours.PrivateData, MaxPrivateData); err != nil {
		return nil, source, err
	}
	record, err := adapter.TryEach(ctx, address, func(addr netip.AddrPort) (*cr.Record, error) {
		return a.base.Poller.Connect(ctx, addr, func(local netip.AddrPort) (_ cr.Message, err error) {
			source, err = a.base.GIDs.Pick(route.Want{Local: local.Addr()})
			ours.GID = source.GID
			return ours, err
		})
	})
	if errors.Is(err, unix.ENETUNREACH) {
		// A link that goes down takes its routes along.
		if portErr := a.base.GIDs.CheckPort(); portErr != nil {
			err = fmt.Errorf("%w: %w", err, portErr)
		}
	}
	if err != nil {
		return nil, source, explainRequest(err, source)
	}
	if err := route.FamilyError(record.Peer().GID, source.GID); err != nil {
		record.Destroy()
		return nil, source, err
	}
	return record, source, nil
}

// explainRequest adds the likely cause of an answer that gives none.
func explainRequest(err error, source uverbs.GIDEntry) error {
	reject, rejected := errors.AsType[*RejectError](err)
	switch {
	case errors.Is(err, cr.ErrNoReply) && source.Index != 0:
		return fmt.Errorf("%w (uDAPL does so unless the dialer uses GID index 0, and ours was %d, %v: "+
			"set Config.GIDIndex, or give scm-pingpong -g 0)", err, source.Index, source.GID)
	case rejected && reject.ByManager:
		return fmt.Errorf("%w (it lacks resources, or has no GID that reaches ours, %v)", err, source.GID)
	}
	return err
}
