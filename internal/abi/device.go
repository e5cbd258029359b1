package abi

import (
	"encoding/binary"

	"github.com/purerdma/purerdma/internal/sys"
)

// GetContext makes the node's one context, and returns its async event fd.
func (c *Conn) GetContext(d DriverData) (asyncFD int, err error) {
	if c.useWrite {
		var resp getContextResp
		err := c.send(cmdGetContext, Bytes(&bareRequest{}), Bytes(&resp), d)
		c.vectors = resp.CompVectors
		return int(resp.AsyncFD), err
	}
	err = c.ioctl(ObjectDevice, methodGetContext, func(cmd *command) {
		cmd.out(attrContextVectors, Bytes(&c.vectors))
		cmd.driverData(d)
	})
	if err != nil {
		return 0, err
	}
	fd, err := c.create(ObjectAsyncEvent, methodAsyncEventAlloc, attrAsyncEventFD, func(*command) {})
	return int(fd), err
}

// Vectors returns the number of the device's completion vectors, once there is a context.
func (c *Conn) Vectors() int { return int(c.vectors) }

// CreateCompChannel returns the fd of a new completion channel.
func (c *Conn) CreateCompChannel() (int, error) {
	var fd uint32
	err := c.send(cmdCreateCompChannel, Bytes(&bareRequest{}), Bytes(&fd), DriverData{})
	return int(fd), err
}

// QueryDevice returns the device's limits.
func (c *Conn) QueryDevice() (attr DeviceAttr, err error) {
	err = c.send(cmdQueryDevice, Bytes(&bareRequest{}), Bytes(&attr), DriverData{})
	return attr, err
}

// HasODP reports whether the device has on-demand paging. It always goes by ioctl.
func (c *Conn) HasODP() (bool, error) {
	var resp deviceAttrEx
	err := c.ioctl(ObjectDevice, methodInvokeWrite, func(cmd *command) {
		cmd.wrapWrite(cmdExtended|cmdQueryDevice, make([]byte, 8), Bytes(&resp), DriverData{})
	})
	return resp.ODPCaps&1 != 0, err
}

// Port is a port's state, with the speed that does not fit PortAttr.
type Port struct {
	PortAttr
	Speed uint32
}

// PortNeedsGRH is the bit of PortAttr.Flags for a port that cannot route by LID alone.
const PortNeedsGRH = 1

// QueryPort returns a port's state.
func (c *Conn) QueryPort(port uint8) (Port, error) {
	var resp portAttrEx
	if c.useWrite {
		err := c.send(cmdQueryPort, Bytes(&queryPortReq{Port: port}), Bytes(&resp.Legacy), DriverData{})
		return Port{PortAttr: resp.Legacy}, err
	}
	err := c.ioctl(ObjectDevice, methodQueryPort, func(cmd *command) {
		cmd.uint64(attrQueryPortNum, uint64(port))
		cmd.out(attrQueryPortResp, Bytes(&resp))
	})
	return Port{resp.Legacy, binary.NativeEndian.Uint32(Bytes(&resp)[len(Bytes(&resp))-4:])}, err
}

// QueryGIDTable returns the filled entries of every port. It has no twin in
// the write interface, so it always goes by ioctl.
func (c *Conn) QueryGIDTable() ([]GIDEntry, error) {
	const most = 2047 // an attribute's length has 16 bits
	for size := 32; ; size = min(size*8, most) {
		entries := make([]GIDEntry, size)
		var count uint64
		err := c.ioctl(ObjectDevice, methodQueryGIDTable, func(cmd *command) {
			cmd.uint64(attrGIDTableEntrySize, uint64(len(Bytes(&entries[0]))))
			cmd.outPinned(attrGIDTableEntries, sliceBytes(entries))
			cmd.out(attrGIDTableCount, Bytes(&count))
		})
		// EINVAL is all that the kernel says of a buffer that is too small.
		if err != sys.EINVAL || size == most {
			return entries[:count], err
		}
	}
}

// QueryGID returns one entry, always by ioctl. An empty one gives ENODATA.
func (c *Conn) QueryGID(port uint8, index uint32) (entry GIDEntry, err error) {
	err = c.ioctl(ObjectDevice, methodQueryGIDEntry, func(cmd *command) {
		cmd.uint64(attrGIDEntryPort, uint64(port))
		cmd.uint64(attrGIDEntryIndex, uint64(index))
		cmd.uint32(attrGIDEntryFlags, 0)
		cmd.out(attrGIDEntryResp, Bytes(&entry))
	})
	return entry, err
}

// Handles asks the kernel for the context's objects of one kind, always by
// ioctl. The list is cut at 16,383.
func (c *Conn) Handles(kind Object) ([]Handle, error) {
	const most = 16383 // an attribute's length has 16 bits
	for size := 64; ; size = most {
		list := make([]Handle, size)
		var total uint32
		err := c.ioctl(ObjectDevice, methodInfoHandles, func(cmd *command) {
			cmd.uint64(attrInfoObjectID, uint64(kind))
			cmd.out(attrInfoTotalHandles, Bytes(&total))
			cmd.outPinned(attrInfoHandlesList, sliceBytes(list))
		})
		if err != nil || int(total) < size || size == most {
			return list[:total], err
		}
	}
}
