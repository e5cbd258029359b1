package abi

import (
	"encoding/binary"
	"runtime"
	"sync"
	"unsafe"

	"github.com/purerdma/purerdma/internal/sys"
)

// DriverData is what a provider adds to a command and wants back from it.
type DriverData struct{ In, Out []byte }

const (
	maxAttrs  = 14  // creating a QP takes the most
	arenaSize = 384 // the device's attributes are the largest answer
)

// command is one request under construction. Inputs are copied into the arena
// and outputs out of it, so callers may pass stack memory.
type command struct {
	header ioctlHeader // the attributes must follow it directly
	attrs  [maxAttrs]ioctlAttr
	arena  [arenaSize]byte

	// brief says that the kernel will not wait; see sys.Ioctl.
	brief   bool
	used    int
	outputs []output
	pins    runtime.Pinner
}

type output struct{ dst, src []byte }

var commands = sync.Pool{New: func() any { return new(command) }}

// newCommand returns an empty, pinned command. The caller must release it.
func newCommand(driver DriverID, object Object, m method) *command {
	c := commands.Get().(*command)
	c.pins.Pin(c)
	c.header = ioctlHeader{Length: uint16(unsafe.Sizeof(c.header)), Object: object, Method: m, Driver: driver}
	return c
}

func (c *command) release() {
	clear(c.arena[:c.used])
	clear(c.outputs)
	c.brief, c.used, c.outputs = false, 0, c.outputs[:0]
	c.pins.Unpin()
	commands.Put(c)
}

// take reserves n zeroed and pinned bytes, aligned to eight.
func (c *command) take(n int) []byte {
	size := (n + 7) &^ 7
	if c.used+size > arenaSize {
		b := make([]byte, size)
		c.pins.Pin(&b[0])
		return b[:n]
	}
	c.used += size
	return c.arena[c.used-size:][:n]
}

func (c *command) add(id attrID, length int, data uint64) *ioctlAttr {
	a := &c.attrs[c.header.NumAttrs]
	*a = ioctlAttr{ID: id, Len: uint16(length), Flags: attrMandatory, Data: data}
	c.header.NumAttrs++
	c.header.Length += uint16(unsafe.Sizeof(*a))
	return a
}

// object adds a handle or fd. The kernel puts a new one's number in Data.
func (c *command) object(id attrID, h Handle) *ioctlAttr { return c.add(id, 0, uint64(h)) }

func (c *command) uint32(id attrID, v uint32) { c.add(id, 4, uint64(v)) }
func (c *command) uint64(id attrID, v uint64) { c.add(id, 8, v) }

// in adds an input. Up to eight bytes travel by value.
func (c *command) in(id attrID, b []byte) {
	if len(b) <= 8 {
		copy(Bytes(&c.add(id, len(b), 0).Data), b)
		return
	}
	area := c.take(len(b))
	copy(area, b)
	c.add(id, len(b), Address(area))
}

func (c *command) out(id attrID, dst []byte) {
	area := c.take(len(dst))
	c.outputs = append(c.outputs, output{dst, area})
	c.add(id, len(dst), Address(area))
}

// outPinned adds an output too large for the arena, by pinning it.
func (c *command) outPinned(id attrID, dst []byte) {
	c.pins.Pin(&dst[0])
	c.add(id, len(dst), Address(dst))
}

func (c *command) driverData(d DriverData) {
	if len(d.In) > 0 {
		c.in(attrDriverIn, d.In)
	}
	if len(d.Out) > 0 {
		c.out(attrDriverOut, d.Out)
	}
}

// wrapWrite lays a write command out as the INVOKE_WRITE method.
func (c *command) wrapWrite(cmd writeCommand, req, resp []byte, d DriverData) {
	c.uint64(attrWriteCmd, uint64(cmd))
	c.in(attrCoreIn, req)
	if resp != nil {
		c.out(attrCoreOut, resp)
	}
	c.driverData(d)
}

// layWrite lays a command out for write(), and returns the bytes to write.
// The driver's data follows the core's in both directions.
func (c *command) layWrite(cmd writeCommand, req, resp []byte, d DriverData) []byte {
	const headerSize = int(unsafe.Sizeof(writeHeader{}))
	answer := c.take(len(resp) + len(d.Out))
	message := c.take(headerSize + len(req) + len(d.In))
	header := writeHeader{cmd, uint16(len(message) / 4), uint16(len(answer) / 4)}
	copy(message, Bytes(&header))
	copy(message[headerSize:], req)
	copy(message[headerSize+len(req):], d.In)
	if resp != nil {
		binary.NativeEndian.PutUint64(message[headerSize:], Address(answer))
		c.outputs = append(c.outputs, output{resp, answer}, output{d.Out, answer[len(resp):]})
	}
	return message
}

func (c *command) ioctl(fd int) error {
	return c.finish(sys.Ioctl(fd, verbsIoctl, Address(Bytes(&c.header)), c.brief))
}

func (c *command) write(fd int, message []byte) error {
	return explainWrite(fd, c.finish(sys.WritePinned(fd, Address(message), len(message), c.brief)))
}

func (c *command) finish(errno sys.Errno) error {
	if errno != 0 {
		return errno
	}
	for _, o := range c.outputs {
		copy(o.dst, o.src)
	}
	return nil
}
