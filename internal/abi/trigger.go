package abi

import "github.com/purerdma/purerdma/internal/sys"

// Trigger is a data-path command that is laid out once and sent many times
// without allocating. One goroutine at a time may use it.
//
// It is laid out for both routes; see Conn.tryWrite.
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

// Fire sends the command. Brief says that the kernel will soon return; see sys.Ioctl.
func (t *Trigger) Fire(brief bool) error {
	if settled, err := t.conn.tryWrite(brief, t.message); settled {
		return err
	}
	if errno := sys.Ioctl(t.conn.fd, verbsIoctl, Address(Bytes(&t.cmd.header)), brief); errno != 0 {
		return errno
	}
	return nil
}

// Release unpins the command. It must be called, once, before the Trigger is dropped,
// and does nothing to a nil one.
func (t *Trigger) Release() {
	if t != nil {
		t.cmd.release()
	}
}
