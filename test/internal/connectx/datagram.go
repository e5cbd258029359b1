package connectx

import (
	"slices"

	"golang.org/x/sys/unix"
)

const (
	grhSize      = 40
	multicastQPN = 0xffffff
)

// sendDatagram decodes the WQE's struct mlx5_wqe_av and delivers the message.
func (q *qp) sendDatagram(w *sendWQE, payload []span) syndrome {
	const extendedAddress, hasGRH, firstUDPPort = 0x80, 1 << 30, 0xc000
	av := w.address
	qkey, qpn, word := be.Uint32(av), be.Uint32(av[8:])&indexMask, be.Uint32(av[28:])
	if av[8] != extendedAddress {
		return q.malformed(w, "its address is not marked as one of 48 bytes")
	}
	if qkey >= 1<<31 {
		qkey = q.attr.QKey
	}
	to := path{destination: destination{
		GID: gid(av[32:]), FlowLabel: word & 0xfffff, GIDIndex: uint8(word >> 20), TrafficClass: av[26], HopLimit: av[27],
	}}
	if q.port.roce() {
		to.Global, to.Level, to.mac, to.sourcePort = 1, av[12]>>1&7, [6]byte(av[20:]), be.Uint16(av[14:])
	} else {
		to.Level, to.LID = av[12]&15, be.Uint16(av[14:])
		if word&hasGRH != 0 {
			to.Global = 1
		}
	}
	q.attr.SendPSN = (q.attr.SendPSN + 1) & indexMask
	source, reason := q.port.leave(&to)
	if source.kind == gidRoCEv2 && to.sourcePort < firstUDPPort {
		return q.malformed(w, "its UDP source port is below 0xc000")
	}
	if reason != "" {
		q.drop(reason)
		return success
	}
	receivers, reason := q.findReceivers(&to, qpn)
	if reason != "" {
		q.drop(reason)
	}
	skipped := grhSize
	if to.Global != 0 {
		header := networkHeader(source, &to, w)
		skipped, payload = grhSize-len(header), append(inlineSpan(header), payload...)
	}
	for _, peer := range receivers {
		e := &cqe{
			opcode: cqeSend, length: grhSize + uint32(w.length), immediate: uint32(peer.attr.PKeyIndex), solicited: w.solicited,
			sourceQPN: q.number, sourceLID: q.port.lid, level: to.Level, grh: to.Global != 0,
		}
		if w.opcode == opSendImmediate {
			e.opcode, e.immediate = cqeSendImmediate, w.immediate
		}
		if peer.attr.QKey != qkey {
			q.drop(dropQKey)
		} else if q.ctx.m.loses() {
			q.drop(dropLoss)
		} else if peer.receive(e, skipped, payload) == notReady {
			q.drop(dropNoReceive)
		}
	}
	return success
}

func (q *qp) findReceivers(to *path, qpn uint32) (receivers []*qp, reason dropReason) {
	if qpn != multicastQPN {
		at, _, reason := q.port.route(to)
		if reason != "" {
			return nil, reason
		}
		peer := at.dev.qps[qpn]
		reason = peer.accepts(q, at)
		if reason != "" {
			return nil, reason
		}
		return []*qp{peer}, ""
	}
	switch {
	case to.Global == 0:
		return nil, dropGRH
	case q.port.roce() && to.mac != multicastMAC(to.GID):
		return nil, dropMAC
	case !q.port.roce() && to.LID < firstMulticastLID:
		return nil, dropLID
	}
	for at := range q.ctx.m.ports(q.ctx.dev.layer) {
		for _, peer := range at.dev.groups[to.GID] {
			if at.active() && peer.accepts(q, at) == "" && (peer != q || !q.noLoopback) {
				receivers = append(receivers, peer)
			}
		}
	}
	if receivers == nil {
		return nil, dropGID
	}
	return receivers, ""
}

// networkHeader is what ends the first 40 bytes of a receive: a GRH, or for RoCE v2 the IP header.
func networkHeader(source gidEntry, to *path, w *sendWQE) []byte {
	const baseHeader, datagramHeader, checksum, udpHeader, nextIsBTH = 12, 8, 4, 8, 0x1b
	length, next := baseHeader+datagramHeader+uint16(w.length+3)&^3+checksum, uint8(nextIsBTH)
	if w.opcode == opSendImmediate {
		length += 4
	}
	if source.kind == gidRoCEv2 {
		length, next = length+udpHeader, unix.IPPROTO_UDP
	}
	if source.kind != gidRoCEv2 || !to.GID.addr().Is4() {
		h := be.AppendUint32(nil, 6<<28|uint32(to.TrafficClass)<<20|to.FlowLabel)
		return slices.Concat(be.AppendUint16(h, length), []byte{next, to.HopLimit}, source.gid[:], to.GID[:])
	}
	const dontFragment = 0x40
	h := slices.Concat([]byte{0x45, to.TrafficClass, 0, 0, 0, 0, dontFragment, 0, to.HopLimit, next, 0, 0}, source.gid[12:], to.GID[12:])
	be.PutUint16(h[2:], length+uint16(len(h)))
	var sum uint32
	for pair := range slices.Chunk(h, 2) {
		sum += uint32(be.Uint16(pair))
	}
	sum = sum&0xffff + sum>>16
	be.PutUint16(h[10:], ^uint16(sum+sum>>16))
	return h
}

type membership struct {
	group gid
	lid   uint16
}

type multicastRequest struct {
	GID    gid
	Handle uint32
	LID, _ uint16
}

// attachMulticast follows ib_uverbs_attach_mcast and ib_attach_mcast.
func attachMulticast(c *call, req *multicastRequest, _ *nothing) error {
	q, err := lookup[qp](c, kindQP, req.Handle)
	if err != nil {
		return err
	}
	members, joined := c.dev.groups[req.GID], membership{req.GID, req.LID}
	switch {
	case slices.Contains(q.groups, joined):
		return nil
	case !req.GID.addr().IsMulticast(), q.kind != typeUD, c.dev.layer == InfiniBand && (req.LID < firstMulticastLID || req.LID == 0xffff):
		return unix.EINVAL
	case len(members) == maxGroupMembers:
		return unix.ENOMEM
	case !slices.Contains(members, q):
		c.dev.groups[req.GID] = append(members, q)
	}
	q.groups = append(q.groups, joined)
	q.users++ // the kernel refuses to destroy an attached QP
	return nil
}

func detachMulticast(c *call, req *multicastRequest, _ *nothing) error {
	q, err := lookup[qp](c, kindQP, req.Handle)
	if err != nil {
		return err
	}
	i := slices.Index(q.groups, membership{req.GID, req.LID})
	if i < 0 {
		return unix.EINVAL
	}
	q.leave(i)
	return nil
}

func (q *qp) leave(i int) {
	groups, group := q.ctx.dev.groups, q.groups[i].group
	groups[group] = slices.DeleteFunc(groups[group], func(member *qp) bool { return member == q })
	q.groups = slices.Delete(q.groups, i, i+1)
	q.users--
}
