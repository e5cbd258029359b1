package connectx

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The layout of a UAR page. A send register has two halves, which are used in turn.
const (
	cqDoorbell    = 0x20
	firstRegister = 0x800
	registerHalf  = 0x100
	registersEnd  = 0x1000
)

const (
	registersPerUAR    = 2 // that the kernel hands out
	maxStaticRegisters = 512
	dynamicRegisters   = 2048
)

// The commands in bits 8 to 15 of an mmap's page offset.
const (
	mmapRegular        = 0
	mmapContiguous     = 1
	mmapWriteCombining = 2
	mmapUncached       = 3
	mmapAllocate       = 6
	mmapFirstEntry     = 9 // from here on, the offsets that ALLOC_UAR gave
)

// A uar is a page of doorbell registers, with the queues that are rung on it.
type uar struct {
	ctx      *context
	page     uint32
	uncached bool
	views    map[uint64]*view // by offset; a static UAR has one for each mmap command
	qps      map[*qp]bool
	cqs      map[*cq]bool
	// A register keeps only its last store, so after any doorbell the records of
	// all queues of that kind must be read.
	qpsRung, cqsRung bool
	scans            budget
}

// A view is the model's mapping of a page that the program has mapped.
type view struct {
	uar      *uar
	memory   []byte
	uncached bool
}

func (v *view) word(offset int) *uint64 { return (*uint64)(unsafe.Pointer(&v.memory[offset])) }

// A uarTable is a context's UARs.
type uarTable struct {
	uars    map[uint32]*uar // by page id
	offsets map[uint64]*uar // of those from ALLOC_UAR
	views   []*view
	entries uint64

	// The rest is struct mlx5_bfreg_info, and empty if the library allocates its UARs.
	static      []*uar
	allocated   map[uint64]*uar // by mmapAllocate
	users       []int           // of each static register
	firstHigh   int
	classesUsed bool
}

func (x *context) newUAR() *uar {
	x.dev.lastUAR = x.dev.lastUAR%0xffff + 1
	for x.uars[x.dev.lastUAR] != nil {
		x.dev.lastUAR = x.dev.lastUAR%0xffff + 1
	}
	u := &uar{ctx: x, page: x.dev.lastUAR, views: map[uint64]*view{}, qps: map[*qp]bool{}, cqs: map[*cq]bool{}}
	x.uars[u.page] = u
	return u
}

func (x *context) allocateStaticUARs(registers, lowLatency int, classes bool) {
	for range registers / registersPerUAR {
		x.static = append(x.static, x.newUAR())
	}
	x.allocated, x.users, x.firstHigh, x.classesUsed = map[uint64]*uar{}, make([]int, registers), registers-lowLatency, classes
}

// chooseRegister follows alloc_bfreg: a free low-latency register, or else the
// least used of the others but the first, or else the first.
func (t *uarTable) chooseRegister() int {
	if !t.classesUsed {
		return 0
	}
	for i := t.firstHigh; i < len(t.users); i++ {
		if t.users[i] == 0 {
			return i
		}
	}
	best := 0
	for i := 1; i < t.firstHigh; i++ {
		if best == 0 || t.users[i] < t.users[best] {
			best = i
		}
	}
	return best
}

type (
	uarRequest  struct{ Type uint64 }
	uarResponse struct {
		Handle, Page uint32
		Offset       uint64
	}
)

func allocUAR(c *call, req *uarRequest, resp *uarResponse) error {
	const blueFlame, uncached = 0, 1
	if req.Type > uncached || req.Type == blueFlame && c.m.config.NoWriteCombining {
		return unix.EOPNOTSUPP
	}
	x := c.ctx
	u := x.newUAR()
	u.uncached = req.Type == uncached
	// As in mlx5_entry_to_mmap_offset, an index's high byte lies above the command.
	offset := (x.entries>>8&0xff<<16 | (mmapFirstEntry+x.entries>>16)<<8 | x.entries&0xff) * pageSize
	x.entries++
	x.offsets[offset] = u
	// The page lasts as long as its mapping, and libmlx5 frees it before queues that a program leaves to the close.
	o := &object{free: func() {
		delete(x.offsets, offset)
		delete(x.uars, u.page)
	}}
	*resp = uarResponse{c.add(o, kindUAR, u), u.page, offset}
	return nil
}

// mmap follows mlx5_ib_mmap and uar_mmap. If it succeeds, the real kernel maps the memfd.
func (c *call) mmap() error {
	x, length, offset := c.ctx, c.args[1], c.args[5]
	c.request = &struct{ Length, Protection, Offset uint64 }{length, c.args[2], offset}
	page := offset / pageSize
	command, index := page>>8&0xff, page&0xff
	var u *uar
	switch {
	case (command == mmapWriteCombining || command == mmapAllocate) && c.m.config.NoWriteCombining:
		return unix.EPERM
	case command == mmapContiguous:
		return unix.ENOSYS
	case length == 0 || length > pageSize:
		return c.refuse(unix.EINVAL, "%d bytes are not one page", length)
	case command >= mmapFirstEntry:
		u = x.offsets[offset]
	case command == mmapAllocate && x.static != nil:
		index |= page >> 16 & 0xff << 8
		if index < dynamicRegisters/registersPerUAR && x.allocated[index] == nil {
			u = x.newUAR()
			x.allocated[index] = u
		}
	case (command == mmapRegular || command == mmapWriteCombining || command == mmapUncached) && index < uint64(len(x.static)):
		u = x.static[index]
	}
	if u == nil || offset >= memfdSize {
		return c.refuse(unix.EINVAL, "the context has no UAR at offset %#x", offset)
	}
	if u.views[offset] != nil {
		return nil
	}
	memory, err := unix.Mmap(x.fd, int64(offset), int(pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	v := &view{u, memory, u.uncached || command == mmapUncached}
	u.views[offset] = v
	x.views = append(x.views, v)
	return nil
}

func (t *uarTable) unmapUARs() {
	for _, v := range take(&t.views, nil) {
		_ = unix.Munmap(v.memory)
	}
}

// collect takes the doorbells that were rung on the page, and reports whether there were any.
func (v *view) collect() (rung bool) {
	for offset := firstRegister; offset < registersEnd; offset += registerHalf {
		if atomic.LoadUint64(v.word(offset)) != 0 {
			rung, v.uar.qpsRung = true, true
			v.uar.ringQP(v.takeRegister(offset, registerHalf))
		}
	}
	if atomic.LoadUint64(v.word(cqDoorbell)) != 0 {
		rung, v.uar.cqsRung = true, true
		v.uar.ringCQ(v.takeRegister(cqDoorbell, 8))
	}
	return rung
}

// takeRegister clears a register and returns its first eight bytes.
func (v *view) takeRegister(offset, size int) []byte {
	first := le.AppendUint64(nil, atomic.SwapUint64(v.word(offset), 0))
	x := v.uar.ctx
	if !x.m.tracing && x.m.mode != Stepped {
		return first
	}
	data, used := append(first, v.memory[offset+8:offset+size]...), 8
	clear(v.memory[offset+8 : offset+size])
	for i := 8; i < size; i++ {
		if data[i] != 0 {
			used = (i/blockSize + 1) * blockSize
		}
	}
	name := "wc"
	if v.uncached {
		name = "nc"
	}
	x.trace(Event{Kind: EventRegister, Name: name, Number: v.uar.page, Index: uint32(offset), Data: data[:used]})
	return first
}

// checkStrayStores reports stores outside the registers, and in a register
// whose first word was not written. It is exact only while the program waits.
func (v *view) checkStrayStores() {
	for offset, b := range v.memory {
		if b != 0 {
			v.uar.ctx.violation("a store at offset %#x of UAR %#x is no doorbell", offset, v.uar.page)
			clear(v.memory)
			return
		}
	}
}

// forget clears the doorbells of a QP that is reset or destroyed before the device saw them.
func (u *uar) forget(q *qp) {
	for _, v := range u.views {
		for offset := firstRegister; offset < registersEnd; offset += registerHalf {
			word := atomic.LoadUint64(v.word(offset))
			if be.Uint32(le.AppendUint64(nil, word)[4:])>>8 == q.number && atomic.CompareAndSwapUint64(v.word(offset), word, 0) {
				u.qpsRung = true
				if u.ctx.m.mode == Stepped {
					clear(v.memory[offset : offset+registerHalf])
				}
			}
		}
	}
}

func (u *uar) ringQP(doorbell []byte) {
	number := be.Uint32(doorbell[4:]) >> 8
	q := u.ctx.dev.qps[number]
	switch {
	case q == nil || q.uar != u:
		u.ctx.violation("the doorbell %x on UAR %#x names no QP of that UAR", doorbell, u.page)
	case !q.sends():
		q.violation("a doorbell was rung before RTS")
	default:
		q.fetchSends(doorbell)
	}
}

func (u *uar) ringCQ(doorbell []byte) {
	d, number := u.ctx.dev, be.Uint32(doorbell[4:])
	switch q := d.cqs[number]; {
	case q != nil && q.uar == u:
		q.readArm(doorbell)
	case q != nil || number > d.lastCQN || number <= firstCQN: // else it has been destroyed since
		u.ctx.violation("the doorbell %x on UAR %#x names no CQ of that UAR", doorbell, u.page)
	}
}

// scan reads the records of the queues whose doorbells may have been overwritten.
func (u *uar) scan() {
	m := u.ctx.m
	m.scan++
	if take(&u.qpsRung, false) {
		var behind []*qp
		for q := range u.qps {
			if q.sends() && uint16(q.record.peek(sendWord, m.scan)) != q.sq.fetched {
				behind = append(behind, q)
			}
		}
		for _, q := range sortQPs(behind) {
			q.fetchSends(nil)
		}
	}
	if take(&u.cqsRung, false) {
		for q := range u.cqs {
			if q.record.peek(armWord, m.scan) != q.lastArm {
				q.readArm(nil)
			}
		}
	}
}
