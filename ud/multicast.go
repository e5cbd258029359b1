package ud

import (
	"errors"
	"net"
	"sync"
)

// multicastGroups counts the attachments to each group, since the kernel does not.
type multicastGroups struct {
	sync.Mutex
	attached map[Addr]int
}

// AttachMulticast makes the endpoint receive what is sent to the GID and LID of
// group, until detach or Close is called. It tells the network nothing: the
// JoinMulticast of package cma does both.
func (e *Endpoint) AttachMulticast(group Addr) (detach func() error, err error) {
	g, key := &e.groups, Addr{gid: group.gid, lid: group.lid}
	g.Lock()
	defer g.Unlock()
	if err := e.qp.AttachMulticast(key.gid, key.lid); err != nil {
		return nil, opError("attach", err)
	}
	if g.attached == nil {
		g.attached = map[Addr]int{}
	}
	g.attached[key]++
	return sync.OnceValue(func() error {
		g.Lock()
		defer g.Unlock()
		g.attached[key]--
		if g.attached[key] > 0 {
			return nil
		}
		delete(g.attached, key)
		e.Forget(group)
		if err := e.qp.DetachMulticast(key.gid, key.lid); !errors.Is(err, net.ErrClosed) {
			return opError("detach", err)
		}
		return nil
	}), nil
}
