package cma

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// binding listens on one port number in rdma_cm's TCP and UDP port spaces.
type binding struct {
	t        *transport
	ids      []*id
	addr     *net.TCPAddr
	wildcard bool
	requests *record.Queue[*handshake]
}

func (t *transport) Listen(ctx context.Context, address string) (cm.Binding, error) {
	addrs, err := route.Resolve(ctx, address)
	if err != nil {
		return nil, err
	}
	addr := addrs[0]
	if addr.Addr().IsLoopback() { // the kernel would take it for the wildcard
		return nil, fmt.Errorf("rdma_cm cannot listen on loopback alone; give an address of %s, or no host: %w", t.where(), os.ErrInvalid)
	}
	if !addr.Addr().IsValid() {
		addr = netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port())
	}
	wanted, err := sockaddr(addr)
	if err != nil {
		return nil, err
	}
	t.WatchDevice()
	// A port that is free in one space may be taken in the other.
	for attempt := 1; ; attempt++ {
		b := &binding{t: t, wildcard: addr.Addr().IsUnspecified(), requests: record.NewQueue[*handshake](t.Records)}
		if err = b.start(wanted); err == nil {
			return b, nil
		}
		_ = b.Close() // it never fails
		if addr.Port() != 0 || !errors.Is(err, sys.EADDRINUSE) || attempt == 16 {
			return nil, err
		}
	}
}

func (b *binding) start(wanted abi.Sockaddr) error {
	for _, space := range [...]abi.PortSpace{abi.PortSpaceTCP, abi.PortSpaceUDP} {
		c, bound, err := b.t.bind(b, space, wanted)
		if err != nil {
			return err
		}
		b.addr, wanted = tcpAddr(bound), bound
		b.ids = append(b.ids, c)
		err = b.t.listen(c, bound)
		if err != nil && b.wildcard {
			c.close()
			err = b.listenOnEach(space, err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func listen(c *id, _ abi.Sockaddr) error { return c.do((*abi.CM).Listen) }

// listenOnEach replaces a wildcard on which another device cannot listen. An iWARP
// device takes the real TCP port for either port space, so the second always fails.
// If the adapter's port has no address, it returns wildcardErr.
func (b *binding) listenOnEach(space abi.PortSpace, wildcardErr error) error {
	addrs, err := interfaceAddresses()
	if err != nil {
		return errors.Join(wildcardErr, err)
	}
	result := wildcardErr
	for _, addr := range addrs {
		if b.addr.IP.To4() != nil && !addr.AddrPort().Addr().Is4() {
			continue
		}
		c, bound, err := b.t.bind(b, space, addr.WithPort(uint16(b.addr.Port)))
		if errors.Is(err, sys.EADDRNOTAVAIL) { // it is not on the adapter's port
			continue
		}
		if err == nil {
			b.ids = append(b.ids, c)
			err = b.t.listen(c, bound)
		}
		if err != nil {
			return err
		}
		result = nil
	}
	return result
}

// bind returns a new cm_id, and the address that it got.
func (t *transport) bind(o owner, space abi.PortSpace, addr abi.Sockaddr) (*id, abi.Sockaddr, error) {
	c, ip := &id{owner: o, space: space}, addr.AddrPort().Addr()
	var ends abi.CMEnds
	err := t.create(c)
	if err == nil && ip == netip.IPv6Unspecified() {
		err = c.do((*abi.CM).AllowBothFamilies)
	}
	if err == nil {
		err = t.explainBind(addr.AddrPort(), c.do(func(node *abi.CM, number abi.CMID) error { return node.Bind(number, addr) }))
	}
	if err == nil {
		ends, err = c.queryRoute()
	}
	if err == nil && !ip.IsUnspecified() && !t.carries(&ends) {
		err = t.notOurs(ip)
	}
	if err != nil {
		c.close()
		return nil, addr, err
	}
	return c, ends.Local, nil
}

func (t *transport) explainBind(addr netip.AddrPort, err error) error {
	ip := addr.Addr()
	switch {
	case err == sys.EACCES && addr.Port() != 0 && addr.Port() < 1024:
		return fmt.Errorf("%w: a port below 1024 needs CAP_NET_BIND_SERVICE", err)
	case err != sys.EADDRNOTAVAIL && err != sys.ENODEV:
		return err
	}
	// The kernel says "not available" also when a wildcard is in the way.
	entries, _ := t.Device.GIDs(t.Port) // without them, no address is ours
	i := slices.IndexFunc(entries, func(e uverbs.GIDEntry) bool { return e.GID == ip.As16() })
	if i >= 0 && !route.Owned(entries[i]) {
		return t.otherNamespace(entries[i].GID)
	}
	if (ip.IsUnspecified() || i >= 0) && err == sys.EADDRNOTAVAIL {
		return sys.EADDRINUSE
	}
	return t.notOurs(ip)
}

func (t *transport) notOurs(ip netip.Addr) error {
	return fmt.Errorf("%v is not an address of %s: %w", ip, t.where(), sys.EADDRNOTAVAIL)
}

func (b *binding) handle(event *abi.CMEvent, of *id) {
	switch event.Type {
	case abi.CMConnectRequest:
		h := b.t.adopt(event, of.space)
		if err := b.admit(h, event); err != nil {
			h.Fail(err)
		}
	case abi.CMDeviceRemoval:
		b.Fail(errDeviceRemoved)
	case abi.CMAddrChange:
		if !b.wildcard {
			b.Fail(errAddrChanged)
		}
	}
}

// adopt takes over the cm_id that a request came with.
func (t *transport) adopt(event *abi.CMEvent, space abi.PortSpace) *handshake {
	h := &handshake{id: id{number: event.ID, space: space}, unanswered: true}
	h.mu.Lock()
	defer h.mu.Unlock()
	t.begin(h, record.AcceptingData)
	_ = t.register(&h.id) // Close destroys it
	return h
}

func (b *binding) admit(h *handshake, event *abi.CMEvent) (err error) {
	t := b.t
	if b.requests.Len() >= t.Config.MaxPending {
		return errBacklog
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ends, err = h.queryRoute(); err != nil {
		return err
	}
	if !t.carries(&h.ends) {
		return fmt.Errorf("the listener serves only %s, and %v is on port %d of %s",
			t.where(), h.ends.Local.AddrPort().Addr(), h.ends.Port, deviceName(h.ends.DeviceIndex))
	}
	if h.IsUD() {
		h.privateData = bytes.Clone(event.UD.Private.Bytes())
		dialer := takeTrailer(h.privateData, ud.NewAddr(h.ends.Remote.AddrPort().Addr().As16(), 0, abi.CMUDQKey))
		h.udPeer = cm.Remote{Path: uverbs.Path{GID: dialer.GID()}, QPN: dialer.QPN(), QKey: dialer.QKey()}
	} else {
		told := event.Conn()
		h.readsIn, h.readsOut, h.privateData = told.ResponderResources, told.InitiatorDepth, bytes.Clone(told.Private.Bytes())
	}
	return b.requests.Push(&h.record)
}

// resolveUD gives a listener's path its source GID. A dialer has the kernel's.
func (h *handshake) resolveUD(local cm.Offer) (cm.Remote, error) {
	peer := h.udPeer
	if err := h.checkPartition(); err != nil {
		return peer, cmp.Or(h.record.Err(), err)
	}
	if h.sent.Load() {
		return peer, nil
	}
	if local.QKey != abi.CMUDQKey && (peer.QPN == 0 || len(local.PrivateData) > MaxUDReplyData-trailerSize) {
		return peer, fmt.Errorf("the Q_Key %#x needs a dialer of this package, and %d free bytes of private data each way: %w",
			local.QKey, trailerSize, os.ErrInvalid)
	}
	if own, err := h.t.GIDs.Pick(route.Want{}); err == nil && own.Type == uverbs.GIDTypeIB {
		return cm.Remote{QKey: peer.QKey}, nil // the kernel tells neither the dialer's GID nor its LID
	}
	source, err := h.t.GIDs.Pick(route.Want{Local: h.ends.Local.AddrPort().Addr(), Peer: peer.Path.GID})
	peer.Path.GIDIndex = source.Index
	return peer, err
}

func (b *binding) Addr() net.Addr { return b.addr }

func (b *binding) Next(ctx context.Context) (cm.Handshake, error) { return b.requests.Next(ctx) }

// Fail ends the listener for a cause from outside. Close is still needed.
func (b *binding) Fail(cause error) { b.refuseAll(fmt.Errorf("%w (%w)", cause, net.ErrClosed)) }

func (b *binding) refuseAll(cause error) {
	for _, h := range b.requests.Close(cause) {
		h.Fail(cause)
	}
}

func (b *binding) Close() error {
	b.refuseAll(record.ErrListenerClosed)
	for _, c := range b.ids {
		c.close()
	}
	return nil
}
