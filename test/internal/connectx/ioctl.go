package connectx

import (
	"math"

	"golang.org/x/sys/unix"
)

const driverMLX5 = 1

type attrType int

const (
	attrIn     attrType = iota
	attrOut             // a pointer to a buffer
	attrObject          // a handle or a descriptor, new or existing
)

// An attrSpec is a method's declaration of an attribute.
type attrSpec struct {
	kind      attrType
	min, max  uint16
	mandatory bool
}

func input(size uint16) attrSpec  { return attrSpec{attrIn, size, size, true} }
func output(size uint16) attrSpec { return attrSpec{attrOut, size, size, true} }

func (s attrSpec) optional() attrSpec {
	s.mandatory = false
	return s
}

func (s attrSpec) orMore() attrSpec {
	s.max = math.MaxUint16
	return s
}

var (
	objectAttr = attrSpec{kind: attrObject, mandatory: true}
	constant   = input(8)
	flagsAttr  = attrSpec{attrIn, 4, 8, false}
	anyInput   = input(0).orMore().optional()
	anyOutput  = output(0).orMore().optional()
)

const (
	attrDriverIn  = 0x1000
	attrDriverOut = 0x1001
)

// An attr is an attribute that the caller gave.
type attr struct {
	addr          uint64 // of its struct ib_uverbs_attr
	length, flags uint16
	data          uint64
	bytes         []byte // of an input
}

// A bundle is a method call's attributes.
type bundle struct {
	*call
	attrs map[uint16]*attr
	err   error // the first failure to write to the caller
}

// decodeIoctl follows ib_uverbs_ioctl and ib_uverbs_run_method.
func (c *call) decodeIoctl() (func() error, error) {
	c.route = routeMethod
	if c.m.config.NoIoctl {
		return nil, unix.ENOTTY
	}
	const headerSize, attrSize = 24, 16
	raw, err := c.proc.read(c.args[2], headerSize)
	if err != nil {
		return nil, err
	}
	var header struct {
		Length, Object, Method, Attrs uint16
		Reserved1                     uint64
		Driver, Reserved2             uint32
	}
	decode(raw, &header)
	method, known := methods[[2]uint16{header.Object, header.Method}]
	switch {
	case uint64(header.Length) > pageSize || int(header.Length) != headerSize+attrSize*int(header.Attrs):
		return nil, unix.EINVAL
	case header.Reserved1 != 0 || header.Reserved2 != 0:
		return nil, unix.EPROTONOSUPPORT
	case header.Driver != driverMLX5:
		return nil, unix.EINVAL
	case !known, header.Object == objectUAR && !c.m.config.dynamicUARs():
		return nil, unix.EPROTONOSUPPORT
	case c.ctx != nil && c.ctx.dead:
		return nil, unix.EIO
	}
	c.name = method.name
	raw, err = c.proc.read(c.args[2]+headerSize, attrSize*int(header.Attrs))
	if err != nil {
		return nil, err
	}
	b := &bundle{call: c, attrs: map[uint16]*attr{}}
	for at := 0; at < len(raw); at += attrSize {
		err = b.accept(method, c.args[2]+headerSize+uint64(at), raw[at:at+attrSize])
		if err != nil {
			return nil, err
		}
	}
	for id, spec := range method.attrs {
		if spec.mandatory && b.attrs[id] == nil {
			return nil, unix.EINVAL
		}
	}
	if method.driverData {
		c.driverIn, c.driverOut = b.bytes(attrDriverIn), b.buffer(attrDriverOut)
	}
	run := func() error { return method.run(b) }
	if method.run == nil {
		run, err = b.decodeInvoke()
	}
	return func() error {
		err := run()
		if err != nil {
			return err
		}
		if method.driverData {
			b.markValid(attrDriverOut)
		}
		return b.err
	}, err
}

// accept follows uverbs_set_attr and uverbs_process_attr.
func (b *bundle) accept(m method, addr uint64, raw []byte) (err error) {
	const flagMandatory = 1
	id := le.Uint16(raw)
	a := &attr{addr: addr, length: le.Uint16(raw[2:]), flags: le.Uint16(raw[4:]), data: le.Uint64(raw[8:])}
	spec, known := m.attrs[id]
	if m.driverData && id == attrDriverIn {
		spec, known = anyInput, true
	} else if m.driverData && id == attrDriverOut {
		spec, known = anyOutput, true
	}
	switch {
	case !known && a.flags&flagMandatory != 0:
		return unix.EPROTONOSUPPORT
	case !known:
		return nil
	case b.attrs[id] != nil, a.length < spec.min, a.length > spec.max, le.Uint16(raw[6:]) != 0:
		return unix.EINVAL
	case spec.kind == attrIn && a.length <= 8:
		a.bytes = raw[8 : 8+a.length]
	case spec.kind == attrIn:
		a.bytes, err = b.proc.read(a.data, int(a.length))
	}
	b.attrs[id] = a
	return err
}

func (b *bundle) decodeInvoke() (func() error, error) {
	const coreIn, coreOut, number = 0, 1, 2
	b.route = routeInvoke
	cmd, err := b.findCommand(b.value(number))
	if err != nil {
		return nil, err
	}
	in, out := b.bytes(coreIn), b.buffer(coreOut)
	if uint64(len(in)) < cmd.requestSize || out.length < cmd.responseSize {
		return nil, unix.ENOSPC
	}
	return func() error {
		err := cmd.run(b.call, in, out)
		if err == nil {
			b.markValid(coreOut)
		}
		return err
	}, nil
}

func (b *bundle) has(id uint16) bool { return b.attrs[id] != nil }

func (b *bundle) bytes(id uint16) []byte {
	if !b.has(id) {
		return nil
	}
	return b.attrs[id].bytes
}

func (b *bundle) buffer(id uint16) extent {
	if !b.has(id) {
		return extent{}
	}
	return extent{b.attrs[id].data, uint64(b.attrs[id].length)}
}

// value returns a small input or a handle, and 0 for an attribute that is absent.
func (b *bundle) value(id uint16) uint64 {
	switch a := b.attrs[id]; {
	case a == nil:
		return 0
	case a.length == 4:
		return a.data & math.MaxUint32
	default:
		return a.data
	}
}

func (b *bundle) value32(id uint16) uint32 { return uint32(b.value(id)) }

func (b *bundle) store(addr uint64, data []byte) {
	if b.err == nil {
		b.err = b.proc.write(addr, data)
	}
}

// put follows uverbs_copy_to.
func (b *bundle) put(id uint16, value any) {
	if a := b.attrs[id]; a != nil {
		data := encode(value)
		b.store(a.data, data[:min(len(data), int(a.length))])
		b.markValid(id)
	}
}

// putStruct follows uverbs_copy_to_struct_or_zero.
func (b *bundle) putStruct(id uint16, value any) {
	data := make([]byte, b.buffer(id).length)
	copy(data, encode(value))
	b.put(id, data)
}

func (b *bundle) putHandle(id uint16, handle uint32) {
	b.store(b.attrs[id].addr+8, encode(uint64(handle)))
}

func (b *bundle) markValid(id uint16) {
	const flagValidOutput = 2
	if a := b.attrs[id]; a != nil {
		b.store(a.addr+4, encode(a.flags|flagValidOutput))
	}
}
