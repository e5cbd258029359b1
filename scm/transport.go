package scm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
)

var description = &cm.Manager{
	Name: "scm", QKey: cr.UDQKey, Probe: true,
	RequestData: MaxPrivateData, ReplyData: MaxPrivateData, RejectData: MaxPrivateData,
	UDRequestData: MaxPrivateData, UDReplyData: MaxPrivateData,
	Start: func(host *cm.Host) (cm.Transport, error) { return transport{host}, nil },
}

// transport carries handshakes over the TCP sockets of the adapter's poller.
type transport struct{ *cm.Host }

func (transport) Close() error { return nil }

func (t transport) Dial(ctx context.Context, address string, local cm.Offer) (cm.Handshake, error) {
	var source route.Source
	r, err := cm.TryEach(ctx, address, func(addr netip.AddrPort) (*cr.Record, error) {
		return t.Poller.Connect(ctx, addr, func(from netip.AddrPort) (_ cr.Message, err error) {
			source, err = t.GIDs.Pick(route.Want{Local: from.Addr()})
			return public(t.Message(local, source)), err
		})
	})
	if err != nil {
		return nil, t.explainDial(err, source)
	}
	return &handshake{host: t.Host, tcp: r, peer: r.Peer(), source: source}, nil
}

// explainDial adds what is known to an answer that gives no cause.
func (t transport) explainDial(err error, source route.Source) error {
	reject, rejected := errors.AsType[*RejectError](err)
	switch {
	case errors.Is(err, sys.ENETUNREACH):
		// A link that goes down takes its routes along.
		if portErr := t.GIDs.CheckPort(); portErr != nil {
			return fmt.Errorf("%w: %w", err, portErr)
		}
	case errors.Is(err, cr.ErrNoReply) && source.Index != 0:
		return fmt.Errorf("%w (our GID was %v, at index %d; if the listener is uDAPL, it needs index 0: "+
			"set Config.GIDIndex, or give scm-pingpong -g 0)", err, source.GID, source.Index)
	case rejected && reject.ByManager:
		return fmt.Errorf("%w (scm carries no reason, so see the listener's error; our GID was %v)", err, source.GID)
	}
	return err
}

func (t transport) Listen(ctx context.Context, address string) (cm.Binding, error) {
	addrs, err := route.Resolve(ctx, address)
	if err != nil {
		return nil, err
	}
	l, err := t.Poller.Listen(addrs[0])
	return binding{t.Host, l}, route.ExplainSocket(addrs[0], err)
}

type binding struct {
	host *cm.Host
	*cr.Listener
}

func (b binding) Addr() net.Addr { return net.TCPAddrFromAddrPort(b.Listener.Addr()) }

func (b binding) Next(ctx context.Context) (cm.Handshake, error) {
	r, err := b.Listener.Next(ctx)
	if err != nil {
		return nil, err
	}
	return &handshake{host: b.host, tcp: r, peer: r.Peer()}, nil
}

type handshake struct {
	host   *cm.Host
	tcp    *cr.Record
	peer   cr.Message
	source route.Source // a listener's is zero until Resolve
}

func (h *handshake) Record() *record.Record          { return (*record.Record)(h.tcp) }
func (h *handshake) LocalAddr() net.Addr             { return net.TCPAddrFromAddrPort(h.tcp.LocalAddr()) }
func (h *handshake) RemoteAddr() net.Addr            { return net.TCPAddrFromAddrPort(h.tcp.RemoteAddr()) }
func (h *handshake) IsUD() bool                      { return h.peer.Type == cr.UD }
func (h *handshake) PrivateData() []byte             { return h.peer.PrivateData }
func (h *handshake) Confirm() error                  { return h.tcp.Confirm() }
func (h *handshake) Reject(privateData []byte) error { return h.tcp.Reject(privateData) }
func (h *handshake) Release()                        {}

func (h *handshake) Resolve(local cm.Offer) (_ cm.Remote, err error) {
	p := h.peer
	if h.source.GID == [16]byte{} {
		h.source, err = h.host.GIDs.Pick(route.Want{Local: h.tcp.LocalAddr().Addr(), Peer: p.GID})
		if err != nil {
			return cm.Remote{}, err
		}
	}
	return h.host.Remote(dcm.Message{QPN: p.QPN, GID: p.GID, LID: p.LID, MTU: p.MTU, ReadDepth: p.ReadDepth}, h.source, local)
}

func (h *handshake) Accept(ctx context.Context, local cm.Offer) error {
	reply := public(h.host.Message(local, h.source))
	reply.MTU = min(reply.MTU, h.peer.MTU)
	return h.tcp.Accept(ctx, reply)
}

func (h *handshake) Fail(cause error) {
	_ = h.tcp.Refuse() // unless the reply has gone out
	h.Record().Mark(cause)
}

func (h *handshake) End(clean bool) {
	if clean {
		h.tcp.Disconnect()
	}
	h.tcp.Destroy()
}

func public(m dcm.Message) cr.Message {
	return cr.Message{
		Type: cr.QPType(m.Type), QPN: m.QPN, GID: m.GID, LID: m.LID, MTU: m.MTU, ReadDepth: m.ReadDepth, PrivateData: m.PrivateData,
	}
}
