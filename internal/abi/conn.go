package abi

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/sys"
)

// Conn sends commands to one open uverbs node. It is safe for concurrent use.
type Conn struct {
	fd       int
	driver   DriverID
	useWrite bool
	vectors  uint32

	// writeRefused is set once write() has failed on the ioctl route; see tryWrite.
	writeRefused atomic.Bool
}

// NewConn wraps an open node, which stays the caller's to close. With useWrite
// the commands go by write() and not by ioctl.
func NewConn(fd int, driver DriverID, useWrite bool) *Conn {
	return &Conn{fd: fd, driver: driver, useWrite: useWrite}
}

// FD returns the node's descriptor.
func (c *Conn) FD() int { return c.fd }

// ProbeIoctl returns nil if the node takes the ioctls that a context needs,
// and otherwise the reason. It must come before the context is made.
func ProbeIoctl(fd int, driver DriverID) error {
	// A kernel that has the method misses its mandatory attribute.
	if err := bareIoctl(fd, driver, ObjectAsyncEvent, methodAsyncEventAlloc); err != sys.EINVAL {
		return fmt.Errorf("RDMA ioctl: %w", err)
	}
	// EINVAL is also the answer to a wrong driver id, so rule that out.
	if !driverMatches(fd, driver) {
		return fmt.Errorf("RDMA ioctl for driver %v: %w", driver, sys.EINVAL)
	}
	return nil
}

// ProbeDriver finds a node's driver by trying each id. It gives DriverUnknown
// where the ioctl is refused.
func ProbeDriver(fd int) DriverID {
	if driverMatches(fd, DriverUnknown) {
		return DriverUnknown
	}
	for id := DriverID(1); id < 64; id++ {
		if driverMatches(fd, id) {
			return id
		}
	}
	return DriverUnknown
}

// driverMatches relies on the kernel's checking the driver id (EINVAL) before
// it looks the method up (EPROTONOSUPPORT).
func driverMatches(fd int, driver DriverID) bool {
	const noSuchMethod = 0x0fff
	return bareIoctl(fd, driver, ObjectDevice, noSuchMethod) == sys.EPROTONOSUPPORT
}

func bareIoctl(fd int, driver DriverID, object Object, m method) error {
	c := newCommand(driver, object, m)
	defer c.release()
	return c.ioctl(fd)
}

// Map maps a ring or a doorbell page of the device.
func (c *Conn) Map(offset uint64, size int) ([]byte, error) {
	b, err := sys.MapShared(c.fd, offset, size)
	if err != nil {
		return nil, fmt.Errorf("map a ring of %d bytes: %w", size, err)
	}
	return b, nil
}

// ioctl sends the method that build describes, whatever the route.
func (c *Conn) ioctl(object Object, m method, build func(*command)) error {
	cmd := newCommand(c.driver, object, m)
	defer cmd.release()
	build(cmd)
	return cmd.ioctl(c.fd)
}

// create sends a method that makes an object, and returns its handle or fd.
func (c *Conn) create(object Object, m method, id attrID, build func(*command)) (Handle, error) {
	cmd := newCommand(c.driver, object, m)
	defer cmd.release()
	made := cmd.object(id, 0)
	build(cmd)
	err := cmd.ioctl(c.fd)
	return Handle(made.Data), err
}

// send sends a command of the write interface by the connection's route.
func (c *Conn) send(code writeCommand, req, resp []byte, d DriverData) error {
	cmd := newCommand(c.driver, ObjectDevice, methodInvokeWrite)
	defer cmd.release()
	if c.useWrite {
		return cmd.write(c.fd, cmd.layWrite(code, req, resp, d))
	}
	cmd.wrapWrite(code, req, resp, d)
	return cmd.ioctl(c.fd)
}

// sendBrief is send for a frequent command that has no answer and will not wait.
func (c *Conn) sendBrief(code writeCommand, req []byte) error {
	cmd := newCommand(c.driver, ObjectDevice, methodInvokeWrite)
	defer cmd.release()
	if settled, err := c.tryWrite(true, cmd.layWrite(code, req, nil, DriverData{})); settled {
		return err
	}
	cmd.brief = true
	cmd.wrapWrite(code, req, nil, DriverData{})
	return cmd.ioctl(c.fd)
}

// tryWrite sends a frequent command by write() even on the ioctl route, since the
// kernel parses that in about two thirds of the time. Once write() has been refused
// the whole Conn keeps to the ioctl, which the caller must use unless settled.
func (c *Conn) tryWrite(brief bool, message []byte) (settled bool, err error) {
	if !c.useWrite && c.writeRefused.Load() {
		return false, nil
	}
	switch errno := sys.WritePinned(c.fd, Address(message), len(message), brief); {
	case errno == 0:
		return true, nil
	case c.useWrite || errno != sys.EACCES && errno != sys.EPERM:
		return true, explainWrite(c.fd, errno)
	}
	c.writeRefused.Store(true)
	return false, nil
}

// noMethod reports whether the kernel lacks a native method, so that its twin
// of the write interface must serve.
func noMethod(err error) bool { return errors.Is(err, sys.EPROTONOSUPPORT) }

// explainWrite tells this cause of EACCES from others, such as a prohibited route, by an
// empty write: the kernel checks the credentials before the length.
func explainWrite(fd int, err error) error {
	if err == sys.EACCES && sys.WritePinned(fd, 0, 0, false) == sys.EACCES {
		return fmt.Errorf("%w: the kernel takes RDMA commands by write() only from a thread with "+
			"the very credentials that opened the device, and this process has changed its own "+
			"(setuid or the like); use the ioctl route, or start the process as its final user", err)
	}
	return err
}
