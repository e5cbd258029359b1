package abi

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Trigger is a data-path command that is laid out once and sent many times
// without allocating. One goroutine at a time may use it.
//
// It is laid out for both routes. Even on the ioctl route it goes by write(),
// which the kernel parses in about two thirds of the time, until write() is
// refused once; from then on the whole Conn keeps to the ioctl.
type Trigger struct {
	conn    *Conn
	cmd     *command
	message []byte
}

// Doorbell returns the POST_SEND without work requests that makes a software
// device read the QP's send ring.
func (c *Conn) Doorbell(qp Handle) *Trigger {
	req := postSendReq{QP: qp, WQESize: sendWRSize}
	return c.trigger(cmdPostSend, Bytes(&req), make([]byte, 4))
}

// Arm returns the command that asks for one completion event.
func (c *Conn) Arm(cq Handle, solicitedOnly bool) *Trigger {
	req := reqNotifyCQReq{CQ: cq}
	if solicitedOnly {
		req.SolicitedOnly = 1
	}
	return c.trigger(cmdReqNotifyCQ, Bytes(&req), nil)
}

func (c *Conn) trigger(code writeCommand, req, resp []byte) *Trigger {
	cmd := newCommand(c.driver, ObjectDevice, methodInvokeWrite)
	cmd.wrapWrite(code, req, resp, DriverData{})
	return &Trigger{c, cmd, cmd.layWrite(code, req, resp, DriverData{})}
}

// Fire sends the command. With brief set the Go scheduler is not told, which
// is quicker, but holds up this P and the collector until the kernel returns.
func (t *Trigger) Fire(brief bool) error {
	c := t.conn
	if c.useWrite || !c.writeRefused.Load() {
		errno := fire(brief, unix.SYS_WRITE, uintptr(c.fd), uintptr(Address(t.message)), uintptr(len(t.message)))
		switch {
		case errno == 0:
			return nil
		case c.useWrite || errno != unix.EACCES && errno != unix.EPERM:
			return explainWrite(errno)
		}
		c.writeRefused.Store(true)
	}
	if errno := fire(brief, unix.SYS_IOCTL, uintptr(c.fd), verbsIoctl, uintptr(unsafe.Pointer(t.cmd))); errno != 0 {
		return errno
	}
	return nil
}

func fire(brief bool, trap, a1, a2, a3 uintptr) (errno unix.Errno) {
	for {
		if brief {
			_, _, errno = unix.RawSyscall(trap, a1, a2, a3)
		} else {
			_, _, errno = unix.Syscall(trap, a1, a2, a3)
		}
		if errno != unix.EINTR {
			return errno
		}
	}
}

// Release unpins the command. It must be called, once, before the Trigger is dropped,
// and does nothing to a nil one.
func (t *Trigger) Release() {
	if t != nil {
		t.cmd.release()
	}
}
