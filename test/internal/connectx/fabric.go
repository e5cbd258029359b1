package connectx

import (
	"iter"
	"slices"
)

// ports yields the ports on one of the two fabrics: an Ethernet and an InfiniBand subnet.
func (m *model) ports(layer LinkLayer) iter.Seq[*port] {
	return func(yield func(*port) bool) {
		for _, d := range m.devices {
			for _, p := range d.ports {
				if d.layer == layer && !yield(p) {
					return
				}
			}
		}
	}
}

// A dropReason says why the fabric did not deliver a message. It is empty if it did.
type dropReason string

const (
	dropCut        dropReason = "cut"
	dropLoss       dropReason = "loss"
	dropPortDown   dropReason = "port down"
	dropSourceGID  dropReason = "source GID"
	dropMAC        dropReason = "MAC"
	dropLID        dropReason = "LID"
	dropGID        dropReason = "GID"
	dropGRH        dropReason = "GRH"
	dropMTU        dropReason = "MTU"
	dropQPN        dropReason = "QPN"
	dropState      dropReason = "QP state"
	dropPKey       dropReason = "P_Key"
	dropQKey       dropReason = "Q_Key"
	dropPSN        dropReason = "PSN"
	dropReturnPath dropReason = "return path"
	dropNoReceive  dropReason = "no receive"
	dropRefused    dropReason = "refused"
)

func (q *qp) drop(reason dropReason) {
	m := q.ctx.m
	m.drops[string(reason)]++
	if m.config.Verbose {
		logf("%s: QP %#x: a message was dropped: %s", q.ctx.dev.name, q.number, reason)
	}
}

func (p *port) active() bool { return p.state() == portActive && p.dev.state == working }

// leave checks that a packet can leave the port, and returns its source GID if it has a GRH.
func (p *port) leave(to *path) (source gidEntry, reason dropReason) {
	switch {
	case p.dev.m.cut:
		return source, dropCut
	case !p.active():
		return source, dropPortDown
	case to.Global == 0 && p.needsGRH():
		return source, dropGRH
	case to.Global == 0:
		return source, ""
	}
	source, err := p.gid(uint32(to.GIDIndex))
	if err != nil || source.kind == gidInfiniBand && allZero(source.gid[8:]) || source.kind == gidRoCEv2 && source.gid.addr().Is4() != to.GID.addr().Is4() {
		return source, dropSourceGID
	}
	return source, ""
}

// route finds the port that takes a unicast packet.
func (p *port) route(to *path) (*port, gidEntry, dropReason) {
	source, reason := p.leave(to)
	if reason != "" {
		return nil, source, reason
	}
	for peer := range p.dev.m.ports(p.dev.layer) {
		switch {
		case p.roce() && peer.mac != to.mac, !p.roce() && peer.lid != to.LID:
			continue
		case !peer.active():
			return nil, source, dropPortDown
		case to.Global != 0 && (!slices.Contains(peer.gids, gidEntry{to.GID, source.kind}) || !p.roce() && allZero(to.GID[8:])):
			return nil, source, dropGID
		}
		return peer, source, ""
	}
	if p.roce() {
		return nil, source, dropMAC
	}
	return nil, source, dropLID
}

// accepts checks a packet from another QP that has arrived at a port.
func (q *qp) accepts(from *qp, at *port) dropReason {
	if q == nil || q.kind != from.kind {
		return dropQPN
	}
	if !q.receives() {
		return dropState
	}
	if q.port != at {
		return dropQPN
	}
	// Two keys match if they name one partition, and one of them is a full member.
	const full = 0x8000
	a, b := q.port.pkeys[q.attr.PKeyIndex], from.port.pkeys[from.attr.PKeyIndex]
	if a&^full == 0 || a&^full != b&^full || (a|b)&full == 0 {
		return dropPKey
	}
	return ""
}

// findPeer returns the responder to a connected QP's message, if it would take it.
func (q *qp) findPeer(length uint64) (*qp, dropReason) {
	at, source, reason := q.port.route(&q.path)
	if reason != "" {
		return nil, reason
	}
	if min(length, mtuBytes(q.attr.MTU)) > mtuBytes(min(q.port.mtu, at.mtu)) {
		return nil, dropMTU
	}
	peer := at.dev.qps[q.attr.DestQPN]
	reason = peer.accepts(q, at)
	if reason != "" {
		return nil, reason
	}
	// A responder checks a packet's addresses against its own path.
	back, peerSource, reason := peer.port.route(&peer.path)
	switch {
	case (q.path.Global == 0) != (peer.path.Global == 0):
		return nil, dropGRH
	case reason != "" || back != q.port, q.kind == typeRC && peer.attr.DestQPN != q.number:
		return nil, dropReturnPath
	case q.path.Global != 0 && (peer.path.GID != source.gid || peerSource != gidEntry{q.path.GID, source.kind}):
		return nil, dropReturnPath
	case q.kind == typeRC && q.attr.SendPSN != peer.attr.RecvPSN:
		return nil, dropPSN
	}
	return peer, ""
}
