package scm

import (
	"net"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// What both sides of a handshake do: tell of their QP, and connect it to the
// one that they are told of.

func (a *Adapter) describeRC(p *rc.Prepared, privateData []byte) cr.Message {
	return cr.Message{
		Type: cr.RC, QPN: p.QPN(), LID: a.base.LID, MTU: int(p.MTU()), ReadDepth: uint8(p.ReadDepth()),
		PrivateData: privateData,
	}
}

func (a *Adapter) describeUD(u *ud.Endpoint, privateData []byte) cr.Message {
	return cr.Message{Type: cr.UD, QPN: u.LocalAddr().QPN(), LID: a.base.LID, MTU: u.MaxPayload(), PrivateData: privateData}
}

// connectRC takes p to RTS. From then on the endpoint ends the record.
func (a *Adapter) connectRC(p *rc.Prepared, record *cr.Record, gidIndex int) (*rc.Endpoint, error) {
	told := record.Peer()
	return a.base.Connect(p, rc.Peer{
		Path: uverbs.Path{GID: told.GID, LID: told.LID, GIDIndex: gidIndex},
		QPN:  told.QPN, MTU: uverbs.MTU(told.MTU), ReadDepth: int(told.ReadDepth),
		SendPSN: cr.StartPSN, RecvPSN: cr.StartPSN, PrivateData: told.PrivateData,
		LocalAddr:  net.TCPAddrFromAddrPort(record.LocalAddr()),
		RemoteAddr: net.TCPAddrFromAddrPort(record.RemoteAddr()),
		OnEnd: func(clean bool) {
			if clean {
				record.Disconnect()
			} else {
				record.Destroy()
			}
		},
	})
}

// establish hands ep out if its handshake ended well, and else closes it.
func (a *Adapter) establish(ep *rc.Endpoint, record *cr.Record, err error) (*rc.Endpoint, error) {
	if err != nil {
		ep.Abort(err)
		_ = ep.Close() // it has nothing to add to err
		return nil, err
	}
	record.OnDisconnect(ep.NotifyPeerGone)
	a.base.Log.Debug("connected", "peer", ep.RemoteAddr())
	return ep, nil
}

// foundUD returns the peer of a UD handshake, which carries no Q_Key.
func foundUD(u *ud.Endpoint, record *cr.Record) ud.Peer {
	told := record.Peer()
	addr := ud.NewAddr(told.GID, told.QPN, u.LocalAddr().QKey()).WithLID(told.LID)
	return ud.Peer{Addr: addr, PrivateData: told.PrivateData}
}
