package connectx

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	routeMethod = "method"
	routeInvoke = "invoke"
	routeWrite  = "write"
	routeMmap   = "mmap"
)

// A call is one command on its way through the model.
type call struct {
	*trap
	m    *model
	dev  *device
	ctx  *context // nil before GET_CONTEXT
	proc *process

	name      CommandName
	route     string
	driverIn  []byte
	driverOut extent
	asyncFile *eventFile    // named by an attribute
	cqUAR     *uint32       // named by an attribute
	qpFlags   uint32        // beyond the plain request
	takes     time.Duration // before the answer

	responseLength uint32 // of an extended command

	request, response any // for the trace
	driverAnswer      []byte
}

// serveCall decodes a system call on a device. Each route sets the call's name
// and returns the step that carries it out.
func (m *model) serveCall(t *trap, dev *device, ctx *context) {
	if !t.settle() {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	c := &call{trap: t, m: m, dev: dev, ctx: ctx}
	if ctx != nil {
		c.proc = ctx.proc
	}
	c.proc = m.processOf(int(t.tid), c.proc)
	var run func() error
	var err error
	switch t.number {
	case unix.SYS_IOCTL:
		run, err = c.decodeIoctl()
	case unix.SYS_WRITE:
		run, err = c.decodeWrite()
	case unix.SYS_MMAP:
		c.name, c.route, run = "MMAP", routeMmap, c.mmap
	default:
		err = unix.EINVAL
	}
	if err != nil {
		c.answer(err)
		return
	}
	m.admit(c.name, func(waited bool) {
		if !waited || t.settle() {
			c.carryOut(run)
		}
	})
}

// These need no firmware, or succeed without it (mlx5_internal_err_ret_value).
// MODIFY_QP decides for itself.
var worksWhenBroken = []CommandName{
	"DEALLOC_PD", "DEREG_MR", "DEALLOC_MW", "DESTROY_AH", "DESTROY_CQ", "DESTROY_QP", "DESTROY_SRQ", "DESTROY_UAR", "DETACH_MCAST",
	"MODIFY_QP", "GET_CONTEXT", "QUERY_GID_ENTRY", "QUERY_GID_TABLE", "INFO_HANDLES", "CREATE_COMP_CHANNEL", "CREATE_AH", "MMAP",
}

func (c *call) carryOut(run func() error) {
	m := c.m
	// A device would have acted on the doorbells that came before the command.
	m.pass++
	if m.mode == Running {
		m.step()
	}
	var err error
	switch {
	case c.ctx != nil && c.ctx.dead, c.dev.state == removed:
		err = unix.EIO
	case c.ctx == nil && c.name != "GET_CONTEXT":
		err = unix.EINVAL
	case c.dev.state == broken && !slices.Contains(worksWhenBroken, c.name):
		err = unix.EIO
	default:
		err = m.injectedFailure(c.name, c.proc)
	}
	if err == nil {
		err = run()
	}
	c.trace(errnoOf(err))
	if m.mode == Running {
		m.runQueues()
	}
	m.stir()
	if c.takes > 0 {
		time.AfterFunc(c.takes, func() { c.answer(err) })
	} else {
		c.answer(err)
	}
}

func errnoOf(err error) unix.Errno {
	if err == nil {
		return 0
	}
	errno := unix.EIO
	errors.As(err, &errno)
	return errno
}

func (c *call) answer(err error) {
	if c.m.config.Verbose {
		logf("%s: %s by %s from thread %d: %v", c.dev.name, c.name, c.route, c.tid, err)
	}
	switch {
	case err != nil:
		c.reply(0, errnoOf(err))
	case c.number == unix.SYS_MMAP:
		c.proceed()
	case c.number == unix.SYS_WRITE:
		c.reply(int64(c.args[2]), 0)
	default:
		c.reply(0, 0)
	}
}

// refuse fails the command for a fault in its driver data.
func (c *call) refuse(errno unix.Errno, format string, args ...any) error {
	c.m.violation("%s: %s: %s", c.dev.name, c.name, fmt.Sprintf(format, args...))
	return errno
}

// decode fills a structure from b, as if zeros followed it.
func decode(b []byte, into any) {
	padded := make([]byte, binary.Size(into))
	copy(padded, b)
	_, _ = binary.Decode(padded, le, into) // fails only for a short buffer
}

func encode(from any) []byte {
	b, _ := binary.Append(nil, le, from) // fails only for a type without a fixed size
	return b
}

func allZero(b []byte) bool { return !slices.ContainsFunc(b, func(x byte) bool { return x != 0 }) }

// driverRequest decodes the driver data and reports whether all beyond the structure is zero.
func (c *call) driverRequest(into any) bool {
	decode(c.driverIn, into)
	return allZero(c.driverIn[min(len(c.driverIn), binary.Size(into)):])
}

// driverResponse writes as much as the caller has room for.
func (c *call) driverResponse(from any) error {
	b := encode(from)
	c.driverAnswer = b[:min(uint64(len(b)), c.driverOut.length)]
	return c.proc.write(c.driverOut.addr, c.driverAnswer)
}

// needDriverRoom refuses a command whose driver always writes n bytes. The
// kernel would fault, or write beyond the caller's buffer.
func (c *call) needDriverRoom(n uint64) error {
	if c.driverOut.length < n {
		return c.refuse(unix.EFAULT, "room for %d bytes of driver response, and the driver writes %d", c.driverOut.length, n)
	}
	return nil
}

// handle runs a command's handler, and keeps its structures for the trace.
func handle[Request, Response any](c *call, handler func(*call, *Request, *Response) error, req *Request) (*Response, error) {
	resp := new(Response)
	c.request, c.response = req, resp
	return resp, handler(c, req, resp)
}

func log2(n uint64) int { return bits.Len64(n) - 1 }

func powerOfTwo(n uint32) bool { return n&(n-1) == 0 }

func roundUpToPowerOfTwo(n uint32) uint32 { return 1 << bits.Len32(n-1) }
