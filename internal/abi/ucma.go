package abi

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/purerdma/purerdma/internal/sys"
)

// CM is an open rdma_cm node: one event channel, and the way to command its
// cm_ids. It is safe for concurrent use, also with Close, after which calls fail
// with net.ErrClosed.
type CM struct {
	file *os.File
	raw  syscall.RawConn

	// opener takes work for the thread that opened the node. The kernel obeys only
	// threads that share its credentials, and after a setuid in Go none does.
	opener chan func()
	// openerAlive ends with Close. The channel stays open, as ReadEvents may be sending on it.
	openerAlive context.Context
	endOpener   context.CancelFunc

	// open is read-held across a command on fd, which is -1 once closed.
	open sync.RWMutex
	fd   int
}

// OpenCM calls open on a thread of its own, and takes the descriptor over.
func OpenCM(open func() (int, error)) (*CM, error) {
	cm := &CM{opener: make(chan func())}
	cm.openerAlive, cm.endOpener = context.WithCancel(context.Background())
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		for {
			select {
			case work := <-cm.opener:
				work()
			case <-cm.openerAlive.Done():
				return
			}
		}
	}()
	err := cm.onOpener(func() (err error) {
		cm.fd, err = open()
		return err
	})
	if err != nil {
		cm.endOpener()
		return nil, err
	}
	err = sys.SetNonblock(cm.fd) // or os.NewFile would not use the netpoller
	cm.file = os.NewFile(uintptr(cm.fd), "rdma_cm")
	if err == nil {
		cm.raw, err = cm.file.SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(err, cm.Close())
	}
	return cm, nil
}

func (cm *CM) onOpener(work func() error) error {
	done := make(chan error)
	select {
	case cm.opener <- func() { done <- work() }:
		return <-done
	case <-cm.openerAlive.Done():
		return net.ErrClosed
	}
}

// Close waits for the calls in progress, ends ReadEvents and closes the node,
// which destroys the cm_ids that are left.
func (cm *CM) Close() error {
	cm.open.Lock()
	cm.fd = -1
	cm.open.Unlock()
	defer cm.endOpener()
	return cm.file.Close()
}

// layCM lays a command out for write(), and returns the bytes to write. The
// address of resp goes to the given offset of req.
func (c *command) layCM(code cmCommand, req, resp []byte, offset uintptr) []byte {
	const headerSize = unsafe.Sizeof(cmHeader{})
	message := c.take(int(headerSize) + len(req))
	copy(message, Bytes(&cmHeader{code, uint16(len(req)), uint16(len(resp))}))
	copy(message[headerSize:], req)
	if resp != nil {
		answer := c.take(len(resp))
		copy(answer, resp) // an older kernel leaves the end as it is
		binary.NativeEndian.PutUint64(message[headerSize+offset:], Address(answer))
		c.outputs = append(c.outputs, output{resp, answer})
	}
	return message
}

func (cm *CM) write(c *command, fd int, message []byte) error {
	err := c.finish(sys.WritePinned(fd, Address(message), len(message), false))
	if err != sys.EACCES {
		return err
	}
	return cm.onOpener(func() error {
		errno := sys.WritePinned(fd, Address(message), len(message), false)
		// The credentials are checked before the length, which gives EINVAL.
		if errno == sys.EACCES && sys.WritePinned(fd, Address(message), 1, false) == sys.EACCES {
			return errCredentials
		}
		return c.finish(errno)
	})
}

var errCredentials = fmt.Errorf("%w: rdma_cm takes commands only from a thread with the very credentials that "+
	"opened it, and this process has changed its own since (setuid or the like); open the adapter "+
	"after the change, or use scm", sys.EACCES)

// send sends the command that lay describes.
func (cm *CM) send(lay func(*command) []byte) error {
	c := newCommand(0, 0, 0)
	defer c.release()
	message := lay(c)
	cm.open.RLock()
	defer cm.open.RUnlock()
	if cm.fd < 0 {
		return net.ErrClosed
	}
	return cm.write(c, cm.fd, message)
}

// ask sends a command that starts with the address of its answer, if it has one.
func (cm *CM) ask(code cmCommand, req, resp []byte) error {
	return cm.send(func(c *command) []byte { return c.layCM(code, req, resp, 0) })
}

// ReadEvents calls handle for each event, and in between parks in Go's netpoller.
// The event is handle's only until it returns. ReadEvents ends with an error, which
// after Close is net.ErrClosed.
func (cm *CM) ReadEvents(handle func(*CMEvent)) (err error) {
	c := newCommand(0, 0, 0)
	defer c.release()
	var event CMEvent
	message := c.layCM(cmGetEvent, Bytes(new(uint64)), Bytes(&event), 0)
	// Close waits for a batch, and so it is bounded.
	batch := func(fd uintptr) bool {
		for range 64 {
			if err = cm.write(c, int(fd), message); err != nil {
				return err != sys.EAGAIN
			}
			handle(&event)
		}
		return true
	}
	for cm.raw.Read(batch) == nil {
		if err != nil {
			return err
		}
	}
	return net.ErrClosed
}

// Conn returns the parameters of an event of the TCP port space.
func (e *CMEvent) Conn() *CMConnParam { return (*CMConnParam)(unsafe.Pointer(&e.UD)) }

// CreateID makes a cm_id whose events carry key, which must not be zero.
func (cm *CM) CreateID(key uint64, space PortSpace) (id CMID, err error) {
	req, id := cmCreateIDReq{Key: key, Space: space}, NoCMID
	err = cm.send(func(c *command) []byte {
		return c.layCM(cmCreateID, Bytes(&req), Bytes(&id), unsafe.Offsetof(req.Response))
	})
	return id, err
}

// DestroyID destroys a cm_id with its unread events. The kernel rejects or
// disconnects the peer, as the state calls for, and sleeps until that is sent.
func (cm *CM) DestroyID(id CMID) error {
	var reported uint32
	return cm.ask(cmDestroyID, Bytes(&cmIDReq{ID: id}), Bytes(&reported))
}

// AllowBothFamilies lets a listener on IPv6's wildcard take IPv4 too, whatever
// the host's default. It must come before Bind.
func (cm *CM) AllowBothFamilies(id CMID) error { return cm.setOption(id, cmOptionAFOnly, 0, 0, 0, 0) }

// SetTypeOfService sets the traffic class of both directions, from which the kernel
// also derives the service level. It must come before ResolveRoute.
func (cm *CM) SetTypeOfService(id CMID, class uint8) error {
	return cm.setOption(id, cmOptionTOS, class)
}

func (cm *CM) setOption(id CMID, name uint32, value ...byte) error {
	return cm.send(func(c *command) []byte {
		pinned := c.take(len(value))
		copy(pinned, value)
		return c.layCM(cmSetOption, Bytes(&cmOptionReq{Address(pinned), id, cmOptionLevelID, name, uint32(len(value))}), nil, 0)
	})
}

// Bind gives a cm_id a local address, and with a specific one also a device.
func (cm *CM) Bind(id CMID, addr Sockaddr) error {
	return cm.ask(cmBindIP, Bytes(&cmBindReq{Addr: addr, ID: id}), nil)
}

// Listen listens with the largest backlog that the kernel allows.
func (cm *CM) Listen(id CMID) error { return cm.ask(cmListen, Bytes(&cmBareReq{ID: id}), nil) }

// ResolveAddr starts to find the device and the neighbour that lead to an
// address. With a zero source, the routing table chooses.
func (cm *CM) ResolveAddr(id CMID, source, destination Sockaddr, timeout time.Duration) error {
	return cm.ask(cmResolveIP, Bytes(&cmResolveReq{source, destination, id, uint32(timeout.Milliseconds())}), nil)
}

// ResolveRoute starts to find the path to a resolved address.
func (cm *CM) ResolveRoute(id CMID, timeout time.Duration) error {
	return cm.ask(cmResolveRoute, Bytes(&cmBareReq{id, uint32(timeout.Milliseconds())}), nil)
}

// CMEnds is the part of a route that is worth keeping.
type CMEnds struct {
	NodeGUID      [8]byte
	Local, Remote Sockaddr
	Port          uint8
	DeviceIndex   uint32
}

// NoDeviceIndex is the DeviceIndex from a kernel that does not tell it.
const NoDeviceIndex = ^uint32(0)

// QueryRoute returns a cm_id's addresses and device.
func (cm *CM) QueryRoute(id CMID) (CMEnds, error) {
	r := CMRoute{DeviceIndex: NoDeviceIndex}
	err := cm.ask(cmQueryRoute, Bytes(&cmIDReq{ID: id}), Bytes(&r))
	return CMEnds{r.NodeGUID, r.Local, r.Remote, r.Port, r.DeviceIndex}, err
}

// InitQPAttr returns the attributes for the move to a QP state.
func (cm *CM) InitQPAttr(id CMID, state uint8) (attr CMQPAttr, err error) {
	err = cm.ask(cmInitQPAttr, Bytes(&cmIDReq{ID: id, Argument: uint32(state)}), Bytes(&attr))
	return attr, err
}

// Connect sends a request.
func (cm *CM) Connect(id CMID, param *CMConnParam) error {
	req := cmConnectReq{Param: *param, ID: id}
	req.Param.valid = 1
	return cm.ask(cmConnect, Bytes(&req), nil)
}

// Accept replies to a request. Only from then on does the cm_id have events,
// which carry key.
func (cm *CM) Accept(id CMID, key uint64, param *CMConnParam) error {
	req := cmAcceptReq{Key: key, Param: *param, ID: id}
	req.Param.valid = 1
	return cm.ask(cmAccept, Bytes(&req), nil)
}

// Establish confirms a reply, once the dialer's QP is ready.
func (cm *CM) Establish(id CMID) error { return cm.ask(cmAccept, Bytes(&cmAcceptReq{ID: id}), nil) }

// Reject turns a request down.
func (cm *CM) Reject(id CMID, privateData []byte) error {
	req := cmRejectReq{ID: id}
	req.Len = uint8(copy(req.Data[:255], privateData))
	return cm.ask(cmReject, Bytes(&req), nil)
}

// Disconnect asks the peer to disconnect, or answers its asking.
func (cm *CM) Disconnect(id CMID) error { return cm.ask(cmDisconnect, Bytes(&id), nil) }

// JoinMulticast starts to join a group from a bound cm_id of the UDP port space. The
// event carries key, and destroying the cm_id leaves the group.
func (cm *CM) JoinMulticast(id CMID, key uint64, group Sockaddr) error {
	return cm.ask(cmJoinIP, Bytes(&cmJoinReq{Key: key, Addr: group, ID: id}), Bytes(new(uint32)))
}
