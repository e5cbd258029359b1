package cm

import (
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/uverbs"
)

// Message returns the uDAPL request or reply that offers local from source.
func (h *Host) Message(local Offer, source route.Source) dcm.Message {
	m := dcm.Message{
		Type: dcm.RC, QPN: local.QPN, GID: source.GID, LID: source.LID, MTU: int(local.MTU),
		ReadDepth: uint8(local.ReadDepth), PrivateData: local.PrivateData,
	}
	if local.UD {
		m.Type = dcm.UD
	}
	return m
}

// Remote returns the way from source to the sender of a uDAPL request or reply.
// That carries no Q_Key, so the peer's is taken to be ours.
func (h *Host) Remote(peer dcm.Message, source route.Source, local Offer) (Remote, error) {
	return Remote{
		Path: uverbs.Path{GID: peer.GID, LID: peer.LID, GIDIndex: source.Index},
		QPN:  peer.QPN, QKey: local.QKey, MTU: uverbs.MTU(peer.MTU), ReadDepth: int(peer.ReadDepth),
		SendPSN: dcm.StartPSN, RecvPSN: dcm.StartPSN,
	}, route.FamilyError(peer.GID, source.GID)
}
