package cma

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// resolveTimeout bounds the search for a neighbour, and for a path. The kernel
// sits all of it out even though its three ARP requests fail in 3 s.
const resolveTimeout = 5 * time.Second

func (t *transport) Dial(ctx context.Context, address string, local cm.Offer) (cm.Handshake, error) {
	if local.UD {
		local.PrivateData, _ = withTrailer(local.PrivateData, MaxUDRequestData, local.QPN, local.QKey)
	}
	return cm.TryEach(ctx, address, func(addr netip.AddrPort) (cm.Handshake, error) {
		from, to, routed, err := t.chooseEnds(addr)
		if err != nil {
			return nil, err
		}
		h := &handshake{request: t.connParam(local), ends: abi.CMEnds{Local: from, Remote: to}}
		if err = t.resolveAddress(h, local); err == nil {
			err = h.record.Await(ctx, record.RTUPending)
		}
		if err == nil {
			return h, nil
		}
		h.Fail(err)
		_ = t.destroyer.await(ctx, h.record.Reaped()) // it has logged what matters
		if !h.sent.Load() {
			err = t.explainResolve(err, &h.ends, routed)
		}
		return nil, err
	})
}

func (t *transport) resolveAddress(h *handshake, local cm.Offer) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.space = abi.PortSpaceTCP
	if local.UD {
		h.space = abi.PortSpaceUDP
	}
	t.begin(h, record.ConnPending)
	if err := t.create(&h.id); err != nil {
		return err
	}
	return h.do(func(node *abi.CM, number abi.CMID) error {
		if local.TrafficClass != 0 {
			if err := node.SetTypeOfService(number, local.TrafficClass); err != nil {
				return err
			}
		}
		return addressError(node.ResolveAddr(number, h.ends.Local, h.ends.Remote, resolveTimeout))
	})
}

// stepLocked takes a dialer's next step. It runs on the reader, which spares the
// dialer two wake-ups.
func (h *handshake) stepLocked(event *abi.CMEvent) (err error) {
	switch {
	case event.Type == abi.CMAddrResolved:
		return routeError(h.do(func(node *abi.CM, number abi.CMID) error { return node.ResolveRoute(number, resolveTimeout) }))
	case event.Type == abi.CMRouteResolved:
		if h.ends, err = h.queryRoute(); err != nil {
			return err
		}
		if !h.t.carries(&h.ends) {
			return errOtherPort
		}
		h.sent.Store(true)
		h.record.Advance(record.RepPending)
		return h.do(func(node *abi.CM, number abi.CMID) error { return node.Connect(number, h.request) })
	case event.Type == abi.CMConnectResponse:
		h.privateData, h.unanswered = bytes.Clone(event.Conn().Private.Bytes()), true
	case event.Type == abi.CMEstablished && h.IsUD():
		told := &event.UD
		h.privateData = bytes.Clone(told.Private.Bytes())
		peer := takeTrailer(h.privateData, ud.NewAddr(told.Path.DGID, told.QPN, told.QKey).WithLID(told.Path.DLID))
		h.udPeer = cm.Remote{Path: pathOf(&told.Path), QPN: peer.QPN(), QKey: peer.QKey()}
	default:
		return eventError(event)
	}
	h.request = nil
	h.record.Advance(record.RTUPending)
	return nil
}

// explainResolve adds what is known of the port and the route to the kernel's error.
func (t *transport) explainResolve(err error, ends *abi.CMEnds, routed netip.Addr) error {
	from := ends.Local.AddrPort().Addr()
	if errors.Is(err, errOtherPort) {
		other := deviceName(ends.DeviceIndex)
		return fmt.Errorf("%w: the route leaves from %v, on port %d of %s and not on %s; %w",
			sys.ENETUNREACH, from, ends.Port, other, t.where(), adviseOn(other))
	}
	if _, fromKernel := errors.AsType[sys.Errno](err); !fromKernel {
		return err
	}
	if portErr := t.GIDs.CheckPort(); errors.Is(portErr, uverbs.ErrPortDown) {
		return fmt.Errorf("%w: %w", err, portErr) // it has lost its routes too
	}
	if errors.Is(err, sys.ENODEV) {
		err = cmp.Or(t.checkEthernet(), err)
	}
	if routed.IsValid() {
		return fmt.Errorf("the main route leaves from %v, which is not on %s, and from %v: %w", routed, t.where(), from, err)
	}
	return err
}

// adviseOn says why a device cannot be opened, or else to open it.
func adviseOn(name string) error {
	devices, _ := uverbs.Devices() // without them the advice stands
	for _, d := range devices {
		if d.Name == name && d.Err != nil {
			return d.Err
		}
	}
	return errors.New("open that one, as OpenFor does")
}
