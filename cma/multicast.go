package cma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/ud"
)

// Membership is a UD endpoint's place in a multicast group.
type Membership struct {
	id       *id
	addr     ud.Addr
	detach   func() error
	stopWait func() bool // for the endpoint's closing
}

// JoinMulticast makes u a member of an IP multicast group, as rdma_join_multicast
// does: by IGMP on RoCE, and through the subnet manager on InfiniBand. u then
// receives what is sent to the group, its own datagrams included, until the
// membership or u is closed. u must have the group's Q_Key, which is NewUD's default.
//
// On RoCE v2 the kernel joins only IPv4 groups, and any other gives errors.ErrUnsupported.
func (a *Adapter) JoinMulticast(ctx context.Context, u *ud.Endpoint, group netip.Addr) (*Membership, error) {
	m, err := cm.WithUD(ctx, a.core, u, func(ctx, open context.Context, t cm.Transport) (*Membership, error) {
		if !group.IsMulticast() {
			return nil, fmt.Errorf("it is in neither 224.0.0.0/4 nor ff00::/8: %w", os.ErrInvalid)
		}
		return t.(*transport).join(ctx, open, u, group.Unmap())
	})
	if err != nil {
		return nil, fmt.Errorf("cma: join %v: %w", group, err)
	}
	return m, nil
}

func (t *transport) join(ctx, open context.Context, u *ud.Endpoint, group netip.Addr) (*Membership, error) {
	ctx, cancel := context.WithTimeout(ctx, t.Config.HandshakeTimeout)
	defer cancel()
	events := make(joinEvents, 1)
	m := &Membership{}
	// Binding and joining wait for the RTNL lock.
	err := t.destroyer.pool.Do(ctx, joinQueue, func() (err error) {
		m.id, err = t.startJoin(events, group)
		return err
	}, func(err error) {
		if err == nil {
			m.id.destroy(nil)
		}
	})
	if err != nil {
		return nil, err
	}
	select {
	case event := <-events:
		err = t.attach(m, u, &event)
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		_ = t.destroyer.await(ctx, m.id.destroy(nil)) // it has logged what matters
		return nil, err
	}
	m.stopWait = context.AfterFunc(open, func() { m.id.destroy(nil) })
	return m, nil
}

func (t *transport) startJoin(events joinEvents, group netip.Addr) (*id, error) {
	own, err := t.ownAddress()
	if err != nil {
		return nil, err
	}
	c, _, err := t.bind(events, abi.PortSpaceUDP, own)
	if err != nil {
		return nil, err
	}
	err = c.do(func(node *abi.CM, number abi.CMID) error {
		return node.JoinMulticast(number, c.key, abi.NewSockaddr(netip.AddrPortFrom(group, 0), 0))
	})
	if err == nil {
		return c, nil
	}
	c.destroy(nil)
	const notSupported = sys.Errno(524) // the kernel's internal ENOTSUPP
	if err == notSupported {
		err = fmt.Errorf("on RoCE v2 the kernel joins only IPv4 groups: %w", errors.ErrUnsupported)
	}
	return nil, err
}

// attach has u receive from the group, and send to it by the kernel's path.
func (t *transport) attach(m *Membership, u *ud.Endpoint, event *abi.CMEvent) error {
	told := &event.UD
	if event.Type != abi.CMMulticastJoin {
		return eventError(event)
	}
	if own := u.LocalAddr().QKey(); own != told.QKey {
		return fmt.Errorf("the group's Q_Key is %#x, and the endpoint's %#x: %w", told.QKey, own, os.ErrInvalid)
	}
	if err := m.id.checkPartition(); err != nil {
		return err
	}
	m.addr = ud.NewAddr(told.Path.DGID, told.QPN, told.QKey).WithLID(told.Path.DLID)
	r, err := t.Poller.NewRecord()
	if err != nil {
		return err
	}
	_, err = u.Adopt(r, ud.Peer{Addr: m.addr}, pathOf(&told.Path), nil)
	if err == nil {
		m.detach, err = u.AttachMulticast(m.addr)
	}
	if err != nil {
		r.Destroy()
	}
	return err
}

// joinEvents owns a membership's cm_id, and keeps its first event.
type joinEvents chan abi.CMEvent

func (joinEvents) Fail(error) {}

func (events joinEvents) handle(event *abi.CMEvent, _ *id) {
	select {
	case events <- *event:
	default:
	}
}

// Addr returns the address at which SendTo reaches the group.
func (m *Membership) Addr() ud.Addr { return m.addr }

// Close leaves the group. It is idempotent.
func (m *Membership) Close() error {
	m.stopWait()
	defer m.id.close()
	return m.detach()
}
