package scm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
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
	var offer route.Offer
	r, err := cm.TryEach(ctx, address, func(addr netip.AddrPort) (*cr.Record, error) {
		return t.Poller.Connect(t.GIDs.Via(ctx, addr.Addr()), addr, func(from netip.AddrPort) (_ cr.Message, err error) {
			offer, err = t.GIDs.Offer(from.Addr(), addr.Addr())
			request := t.Message(local, offer.Plain)
			request.Heartbeats = !local.UD
			for _, source := range offer.Choices {
				request.Choices = append(request.Choices, dcm.Choice{GID: source.GID, MTU: int(min(source.MTU, local.MTU))})
			}
			return public(request), err
		})
	})
	if err != nil {
		return nil, t.explainDial(err, offer)
	}
	h := &handshake{host: t.Host, tcp: r, peer: private(r.Peer()), source: offer.Plain}
	for _, source := range offer.Choices {
		if len(h.peer.Choices) > 0 && h.peer.Choices[0].GID == source.GID {
			h.source = source
		}
	}
	return h, nil
}

// explainDial adds what is known to an answer that gives no cause.
func (t transport) explainDial(err error, offer route.Offer) error {
	source := offer.Plain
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
	case rejected && reject.ByManager && len(reject.PrivateData) > 0:
		quoted := strconv.QuoteToASCII(string(reject.PrivateData))
		reject.Reason, reject.PrivateData = quoted[1:len(quoted)-1], nil
		return reject
	case rejected && reject.ByManager:
		if len(offer.Choices) > 0 {
			source = offer.Choices[0]
		}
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
	return &handshake{host: b.host, tcp: r, peer: private(r.Peer())}, nil
}

type handshake struct {
	host   *cm.Host
	tcp    *cr.Record
	peer   dcm.Message
	source route.Source // a listener's is zero until Resolve
}

func (h *handshake) Record() *record.Record          { return (*record.Record)(h.tcp) }
func (h *handshake) LocalAddr() net.Addr             { return net.TCPAddrFromAddrPort(h.tcp.LocalAddr()) }
func (h *handshake) RemoteAddr() net.Addr            { return net.TCPAddrFromAddrPort(h.tcp.RemoteAddr()) }
func (h *handshake) IsUD() bool                      { return h.peer.Type == dcm.UD }
func (h *handshake) PrivateData() []byte             { return h.peer.PrivateData }
func (h *handshake) Confirm() error                  { return h.tcp.Confirm() }
func (h *handshake) Reject(privateData []byte) error { return h.tcp.Reject(privateData) }
func (h *handshake) Release()                        {}

func (h *handshake) Resolve(local cm.Offer) (cm.Remote, error) {
	if h.source.GID == [16]byte{} {
		if err := h.choose(); err != nil {
			return cm.Remote{}, err
		}
	}
	return h.host.Remote(h.peer, h.source, local)
}

// choose sets a listener's source, and leaves in the request only the dialer's GID that goes with it.
func (h *handshake) choose() (err error) {
	var gids []uverbs.GID
	for _, choice := range h.peer.Choices {
		gids = append(gids, choice.GID)
	}
	var taken int
	h.source, taken, err = h.host.GIDs.Answer(h.tcp.LocalAddr().Addr(), h.peer.GID, gids)
	if err != nil || taken < 0 {
		h.peer.Choices = nil
		return err
	}
	h.peer.Choices = h.peer.Choices[taken:][:1]
	h.peer.GID, h.peer.MTU = h.peer.Choices[0].GID, h.peer.Choices[0].MTU
	return nil
}

func (h *handshake) Accept(ctx context.Context, local cm.Offer) error {
	reply := h.host.Message(local, h.source)
	reply.MTU, reply.Choices = min(reply.MTU, h.peer.MTU), h.peer.Choices
	reply.Heartbeats = h.peer.Heartbeats
	return h.tcp.Accept(ctx, public(reply))
}

// Fail refuses the request, unless the reply has gone out.
func (h *handshake) Fail(cause error) {
	var reason string
	if other, ok := errors.AsType[*route.OtherDeviceError](cause); ok {
		reason = other.Error()
	}
	_ = h.Record().Conn().(interface{ RefuseWith(reason string) error }).RefuseWith(reason)
	h.Record().Mark(cause)
}

func (h *handshake) End(clean bool) {
	if clean {
		h.tcp.Disconnect()
	}
	h.tcp.Destroy()
}

func public(m dcm.Message) cr.Message {
	converted := cr.Message{
		Type: cr.QPType(m.Type), QPN: m.QPN, GID: m.GID, LID: m.LID, MTU: m.MTU, ReadDepth: m.ReadDepth, PrivateData: m.PrivateData,
	}
	*dcm.ExtensionOf(&converted) = m.Extension
	return converted
}

func private(m cr.Message) dcm.Message {
	return dcm.Message{
		Type: dcm.QPType(m.Type), QPN: m.QPN, GID: m.GID, LID: m.LID, MTU: m.MTU, ReadDepth: m.ReadDepth, PrivateData: m.PrivateData,
		Extension: *dcm.ExtensionOf(&m),
	}
}
