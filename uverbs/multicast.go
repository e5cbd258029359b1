package uverbs

// MulticastQPN is the destination QP number of a datagram for a group.
const MulticastQPN = 0xffffff

type multicastGroup struct {
	gid GID
	lid uint16
}

// AttachMulticast makes a UD QP receive the datagrams sent to a group, which
// on RoCE is an IPv6 or IPv4 multicast address with a LID of zero. It does not
// make the host a member of the IP group, which a software device needs too:
// [net.ListenMulticastUDP] on any port does that.
func (qp *QP) AttachMulticast(gid GID, lid uint16) error {
	return qp.obj.command("attach to a multicast group", func() error {
		if qp.kind != UD {
			return invalid("the QP is %v, not UD", qp.kind)
		}
		if !gid.Addr().IsMulticast() {
			return invalid("GID %v is in neither ff00::/8 nor 224.0.0.0/4", gid)
		}
		if err := qp.obj.dev.conn.AttachMulticast(qp.obj.handle, gid, lid); err != nil {
			return err
		}
		if qp.groups == nil {
			qp.groups = map[multicastGroup]bool{}
		}
		qp.groups[multicastGroup{gid, lid}] = true
		return nil
	})
}

// DetachMulticast undoes [QP.AttachMulticast].
func (qp *QP) DetachMulticast(gid GID, lid uint16) error {
	return qp.obj.command("detach from a multicast group", func() error {
		group := multicastGroup{gid, lid}
		if !qp.groups[group] {
			return invalid("the QP is not attached to %v", gid)
		}
		return qp.detach(group)
	})
}

func (qp *QP) detach(group multicastGroup) error {
	err := qp.obj.dev.conn.DetachMulticast(qp.obj.handle, group.gid, group.lid)
	if err == nil {
		delete(qp.groups, group)
	}
	return err
}
