package cm

import (
	"fmt"

	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// Message returns the uDAPL request or reply that offers local from source.
func (h *Host) Message(local Offer, source route.Source) dcm.Message {
	m := dcm.Message{
		Type: dcm.RC, QPN: local.QPN, GID: source.GID, LID: source.LID, MTU: int(min(local.MTU, source.MTU)),
		ReadDepth: uint8(local.ReadDepth), PrivateData: local.PrivateData,
	}
	if local.UD {
		m.Type = dcm.UD
	}
	// A datagram's GRH is all that tells its receiver the sender's GID.
	m.NeedsGRH = source.NeedsGRH || local.UD && source.Type == uverbs.GIDTypeIB
	return m
}

// Remote returns the way from source to the sender of a uDAPL request or reply.
// That carries no Q_Key, so the peer's is taken to be ours.
func (h *Host) Remote(peer dcm.Message, source route.Source, local Offer) (Remote, error) {
	pkeyIndex, err := h.PKeyIndex()
	if err != nil {
		return Remote{}, err
	}
	remote := Remote{
		Path: uverbs.Path{GID: peer.GID, LID: peer.LID, GIDIndex: source.Index, ServiceLevel: h.Config.ServiceLevel},
		QPN:  peer.QPN, QKey: local.QKey, MTU: min(uverbs.MTU(peer.MTU), source.MTU), ReadDepth: int(peer.ReadDepth),
		SendPSN: dcm.StartPSN, RecvPSN: dcm.StartPSN, PKeyIndex: pkeyIndex,
	}
	if source.Type != uverbs.GIDTypeIB {
		return remote, route.FamilyError(peer.GID, source.GID)
	}
	if peer.LID == 0 {
		return remote, fmt.Errorf("the peer's port, with the GID %v, has no LID, and port %d of %s is InfiniBand: %w",
			remote.Path.GID, h.Port, h.Device.Name(), sys.ENETUNREACH)
	}
	// Both ends must agree, since a QP may drop a packet whose GRH it does not expect.
	if !source.NeedsGRH && !peer.NeedsGRH && [8]byte(peer.GID[:]) == [8]byte(source.GID[:]) {
		remote.Path.GID = uverbs.GID{}
	}
	return remote, nil
}

// fitUD returns a copy of cfg whose MTU is no more than one of the port's interfaces carries.
// It leaves a port that is down, and an MTU that is not valid, to ud.New.
func (h *Host) fitUD(cfg *ud.Config) *ud.Config {
	var fitted ud.Config
	if cfg != nil {
		fitted = *cfg
	}
	if largest, err := h.GIDs.LargestMTU(); err == nil && (fitted.MTU == 0 || fitted.MTU.IsValid() && fitted.MTU > largest) {
		fitted.MTU = largest
	}
	return &fitted
}
