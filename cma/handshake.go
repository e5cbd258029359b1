package cma

import (
	"fmt"
	"os"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/defaults"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// What both sides of a handshake do: tell of their QP, and connect it to the
// one that they are told of.

func describeRC(p *rc.Prepared, privateData []byte) *abi.CMConnParam {
	depth := uint8(p.ReadDepth())
	param := &abi.CMConnParam{
		QPN: p.QPN(), ResponderResources: depth, InitiatorDepth: depth,
		FlowControl: 1, Retries: defaults.Retries, RNRRetries: defaults.RNRRetries,
	}
	param.Private.Set(privateData)
	return param
}

func describeUD(u *ud.Endpoint, privateData []byte) *abi.CMConnParam {
	param := &abi.CMConnParam{QPN: u.LocalAddr().QPN()}
	param.Private.Set(privateData)
	return param
}

// connectRC takes p over, and to RTS. From then on the endpoint ends the cm_id.
func (a *Adapter) connectRC(p *rc.Prepared, c *id, route *abi.CMEnds, privateData []byte) (_ *connection, err error) {
	defer p.Close()
	var rtr, rts abi.CMQPAttr
	if err := c.answer(func(cm *abi.CM, h abi.CMID) (err error) {
		if rtr, err = cm.InitQPAttr(h, uint8(uverbs.StateRTR)); err == nil {
			rts, err = cm.InitQPAttr(h, uint8(uverbs.StateRTS))
		}
		return err
	}); err != nil {
		return nil, err
	}
	// Two MTUs would connect, and then fail on the first long message.
	mtu := uverbs.MTU(128) << rtr.PathMTU
	if p.MTU() < mtu {
		return nil, fmt.Errorf("rdma_cm takes the MTU of the dialer's interface, %d, and this endpoint's is %d: %w",
			mtu, p.MTU(), os.ErrInvalid)
	}
	conn := &connection{id: c, gids: &a.base.GIDs, gidIndex: int(rtr.Path.SGIDIndex)}
	local, remote := a.addresses(route)
	conn.ep, err = a.base.Connect(p, rc.Peer{
		Path: pathOf(&rtr.Path), QPN: rtr.DestQPN, MTU: mtu, ReadDepth: int(rts.MaxRdAtomic), SendPSN: rts.SQPSN, RecvPSN: rtr.RQPSN,
		PrivateData: privateData, LocalAddr: local, RemoteAddr: remote,
		KeepAlive: a.cfg.KeepAlive, OnEnd: conn.disconnect, OnClose: conn.release,
	})
	return conn, err
}

func pathOf(p *abi.AHAttr) uverbs.Path {
	return uverbs.Path{
		GID: p.DGID, GIDIndex: int(p.SGIDIndex), LID: p.DLID, HopLimit: p.HopLimit,
		TrafficClass: p.TrafficClass, FlowLabel: p.FlowLabel, ServiceLevel: p.SL,
	}
}

// adoptUD makes found a peer of u, with a record that takes the place of c.
func (a *Adapter) adoptUD(u *ud.Endpoint, c *id, found ud.Peer, path uverbs.Path, finish func() error) (*ud.Peer, error) {
	record, err := a.base.Poller.NewRecord()
	if err != nil {
		return nil, err
	}
	peer, err := u.Adopt(record, found, path, finish)
	if err != nil {
		record.Destroy()
		return nil, err
	}
	c.setState(uncounted)
	return peer, nil
}
