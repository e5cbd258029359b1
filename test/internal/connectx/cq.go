package connectx

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	firstCQN = 0x400
	cqeSize  = 64

	cqIgnoreOverrun = 2
	cqKnownFlags    = 3

	consumerWord, armWord = 0, 1 // of a CQ's record
	// neverArmed is put in a new CQ's arm word, whose first real value can be zero.
	neverArmed = 0xffffffff
	indexMask  = 0xffffff
)

type armState int

const (
	disarmed armState = iota
	armedSolicited
	armedAny
)

type cq struct {
	object
	number          uint32
	ring            *umem
	entries, stride uint32
	record          *record
	uar             *uar
	ignoreOverrun   bool
	overrun         bool

	produced  uint32
	consumed  uint32 // as last read from the record
	solicited uint32 // the value of produced after the last solicited or failed completion
	lastArm   uint32 // the arm word as last read
	armed     armState
	sequence  uint32 // that the next arming must carry: the count of events, modulo 4
}

type (
	// cqRequest is struct ib_uverbs_ex_create_cq.
	cqRequest struct {
		UserHandle                uint64
		Entries, Vector           uint32
		Channel                   int32
		CompMask, Flags, Reserved uint32
	}
	cqResponse struct{ Handle, Entries uint32 }
)

func createCQPlain(c *call, req *struct {
	_, UserHandle   uint64
	Entries, Vector uint32
	Channel, _      int32
}, resp *cqResponse) error {
	full := &cqRequest{UserHandle: req.UserHandle, Entries: req.Entries, Vector: req.Vector, Channel: req.Channel}
	c.request = full
	return createCQ(c, full, resp)
}

func createCQExtended(c *call, req *cqRequest, resp *struct {
	Base      cqResponse
	_, Length uint32
}) error {
	c.response, resp.Length = &resp.Base, c.responseLength
	return createCQ(c, req, &resp.Base)
}

// createCQ follows mlx5_ib_create_cq and create_cq_user.
func createCQ(c *call, req *cqRequest, resp *cqResponse) (err error) {
	if req.CompMask != 0 || req.Reserved != 0 || req.Vector >= completionQueues || req.Entries >= maxCQEntries {
		return unix.EINVAL
	}
	if req.Flags&^cqKnownFlags != 0 {
		return unix.EOPNOTSUPP
	}
	q := &cq{entries: roundUpToPowerOfTwo(req.Entries + 1), ignoreOverrun: req.Flags&cqIgnoreOverrun != 0, lastArm: neverArmed}
	q.userHandle = req.UserHandle
	if req.Channel != -1 {
		q.completions.file, err = c.eventFile(kindChannel, req.Channel)
		if err != nil {
			return err
		}
	}
	var driver struct {
		Ring, Record   uint64
		Stride         uint32
		Compress, _    uint8
		Flags, UARPage uint16
		Reserved       [6]byte
	}
	const flagPad, flagUARPage, flagRealTime = 1, 2, 4
	c.driverRequest(&driver)
	x, d := c.ctx, c.dev
	switch {
	case len(c.driverIn) < 22:
		return c.refuse(unix.EINVAL, "%d bytes of driver data", len(c.driverIn))
	case driver.Flags&^(flagPad|flagUARPage|flagRealTime) != 0 || driver.Flags&flagUARPage != 0 && !c.m.config.dynamicUARs():
		return c.refuse(unix.EINVAL, "unknown flags %#x", driver.Flags)
	case driver.Reserved != [6]byte{}:
		return c.refuse(unix.EINVAL, "reserved fields are set")
	case driver.Compress == 1 || driver.Flags&flagPad != 0:
		return c.refuse(unix.EOPNOTSUPP, "the device offers neither compression nor padding")
	case c.cqUAR != nil:
		q.uar = x.uars[*c.cqUAR]
	case driver.Flags&flagUARPage != 0:
		q.uar = x.uars[uint32(driver.UARPage)]
	case x.static != nil:
		q.uar = x.static[0]
	}
	if q.uar == nil {
		return c.refuse(unix.EINVAL, "no UAR of this context is named")
	}
	err = c.needDriverRoom(4)
	if err != nil {
		return err
	}
	q.stride = driver.Stride
	q.ring, err = c.pinCQRing(driver.Ring, q.entries, q.stride)
	if err != nil {
		return err
	}
	q.record, err = c.pinRecord(driver.Record, 8)
	if err != nil {
		q.ring.unpin()
		return err
	}
	q.number = nextNumber(&d.lastCQN, d.cqs)
	q.free = func() {
		delete(d.cqs, q.number)
		delete(q.uar.cqs, q)
		q.ring.unpin()
		q.record.unpin()
	}
	q.record.traced[armWord] = neverArmed
	err = c.proc.write(driver.Record+4*armWord, be.AppendUint32(nil, neverArmed))
	if err == nil {
		err = c.driverResponse(q.number)
	}
	if err != nil {
		q.free()
		return err
	}
	d.cqs[q.number], q.uar.cqs[q] = q, true
	*resp = cqResponse{c.add(&q.object, kindCQ, q), q.entries - 1}
	return nil
}

func (c *call) pinCQRing(addr uint64, entries, stride uint32) (*umem, error) {
	if stride != cqeSize && stride != 2*cqeSize {
		return nil, c.refuse(unix.EINVAL, "a CQE of %d bytes", stride)
	}
	// mlx5_umem_find_best_cq_quantized_pgoff allows no offset in the device's page.
	if addr%4096 != 0 {
		return nil, c.refuse(unix.EINVAL, "the ring at %#x does not start a page", addr)
	}
	return c.pin(addr, uint64(entries)*uint64(stride), true)
}

// resizeCQ follows mlx5_ib_resize_cq. The device ends the old ring with a
// special entry, and the library moves what it had not polled.
func resizeCQ(c *call, req *struct {
	_               uint64
	Handle, Entries uint32
}, resp *struct{ Entries, _ uint32 }) error {
	q, err := lookup[cq](c, kindCQ, req.Handle)
	if err != nil {
		return err
	}
	if req.Entries < 1 || req.Entries >= maxCQEntries {
		return unix.EINVAL
	}
	entries := roundUpToPowerOfTwo(req.Entries + 1)
	resp.Entries = entries - 1
	if entries == q.entries {
		return nil
	}
	var driver struct {
		Ring     uint64
		Stride   uint16
		Reserved [6]byte
	}
	c.driverRequest(&driver)
	if len(c.driverIn) < 16 || driver.Reserved != [6]byte{} {
		return c.refuse(unix.EINVAL, "%d bytes of driver data, or reserved fields are set", len(c.driverIn))
	}
	ring, err := c.pinCQRing(driver.Ring, entries, uint32(driver.Stride))
	if err != nil {
		return err
	}
	q.readConsumer()
	if q.overrun || q.unpolled() >= min(entries, q.entries) {
		ring.unpin()
		return unix.EINVAL
	}
	q.write(&cqe{opcode: cqeResize})
	q.ring.unpin()
	q.ring, q.entries, q.stride = ring, entries, uint32(driver.Stride)
	return nil
}

func destroyCQ(c *call, req *handleRequest, resp *struct{ CompletionEvents, AsyncEvents uint32 }) error {
	o, err := c.destroy(kindCQ, req.Handle)
	if err == nil {
		resp.CompletionEvents, resp.AsyncEvents = o.completions.count, o.async.count
	}
	return err
}

func (q *cq) unpolled() uint32 { return (q.produced - q.consumed) & indexMask }

func (q *cq) readConsumer() {
	index, ok := q.record.load(consumerWord)
	if !ok {
		return
	}
	if (index-q.consumed)&indexMask > q.unpolled() {
		q.ctx.violation("CQ %#x: the consumer index went from %d to %d, and the device has written %d", q.number, q.consumed, index, q.produced&indexMask)
		return
	}
	q.consumed = index & indexMask
}

// The opcodes of a CQE.
const (
	cqeRequest        = 0
	cqeWriteImmediate = 1
	cqeSend           = 2
	cqeSendImmediate  = 3
	cqeSendInvalidate = 4
	cqeResize         = 5
	cqeRequestError   = 13
	cqeResponderError = 14
)

// A cqe is the fields of struct mlx5_cqe64 and struct mlx5_err_cqe.
type cqe struct {
	opcode, wqeOpcode uint8
	syndrome          syndrome
	qpn, userIndex    uint32
	counter           uint16
	length, immediate uint32
	sourceQPN         uint32
	sourceLID         uint16
	level             uint8
	grh, solicited    bool
	scattered         []byte // a payload that takes the place of the first 32 bytes
}

// push reports false if the CQ has overrun.
func (q *cq) push(e *cqe) bool {
	if !q.ignoreOverrun && !q.overrun && q.unpolled() >= q.entries {
		q.readConsumer()
		if q.unpolled() >= q.entries {
			q.overrun = true
			q.raise(eventCQError)
		}
	}
	if q.overrun {
		return false
	}
	q.write(e)
	urgent := e.solicited || e.syndrome != success
	if urgent {
		q.solicited = q.produced
	}
	if q.armed == armedAny || q.armed == armedSolicited && urgent {
		q.fire()
	}
	return true
}

func (q *cq) write(e *cqe) {
	b := make([]byte, cqeSize)
	b[63] = e.opcode<<4 | uint8(q.produced/q.entries&1)
	be.PutUint32(b[32:], e.userIndex)
	be.PutUint32(b[56:], uint32(e.wqeOpcode)<<24|e.qpn)
	be.PutUint16(b[60:], e.counter)
	if e.syndrome != success {
		b[55] = uint8(e.syndrome)
	} else {
		be.PutUint16(b[22:], e.sourceLID)
		be.PutUint32(b[24:], uint32(e.level)<<24|e.sourceQPN)
		if e.grh {
			b[24] |= 1 << 4
		}
		be.PutUint32(b[36:], e.immediate)
		be.PutUint32(b[44:], e.length)
		if q.ctx.m.mode != Stepped { // whose results are to be repeatable
			be.PutUint64(b[48:], uint64(time.Now().UnixNano()))
		}
	}
	if e.solicited {
		b[63] |= 2
	}
	if e.scattered != nil {
		clear(b[:32])
		copy(b, e.scattered)
		b[63] |= 4
	}
	// The byte with the owner bit goes last, in a call of its own: the unlock and
	// lock of the address space between the calls order the stores on arm64 too.
	addr := q.ring.addr + uint64(q.produced%q.entries+1)*uint64(q.stride) - cqeSize
	q.ring.dma(true, b[:63], extent{addr, 63})
	q.ring.dma(true, b[63:], extent{addr + 63, 1})
	q.ctx.trace(Event{Kind: EventCQE, Number: q.number, Index: q.produced, Data: b})
	q.produced++
}

// readArm acts on the arm word, after its own doorbell or one that may have overwritten it.
func (q *cq) readArm(doorbell []byte) {
	const solicitedOnly = 1 << 24
	word, ok := q.record.load(armWord)
	if !ok {
		return
	}
	if doorbell != nil && (word == neverArmed || q.ctx.m.mode == Stepped && word != be.Uint32(doorbell)) {
		q.ctx.violation("CQ %#x: the doorbell %x does not match the arm record %08x", q.number, doorbell, word)
		return
	}
	q.lastArm = word
	switch sequence := word >> 28; {
	case word == neverArmed:
		return
	case word&^(3<<28|solicitedOnly|indexMask) != 0:
		q.ctx.violation("CQ %#x: the arm record %08x has reserved bits set", q.number, word)
		return
	case sequence == (q.sequence-1)&3 && q.sequence > 0:
		return // the event for this number has been given, and the program has yet to take it
	case sequence != q.sequence&3:
		q.ctx.violation("CQ %#x: armed with sequence number %d after %d events", q.number, sequence, q.sequence)
		return
	}
	// The doorbell's index tells the device of completions that came before the arming.
	unseen := (q.produced - word) & indexMask
	if word&solicitedOnly == 0 {
		q.armed = armedAny
	} else {
		q.armed = max(q.armed, armedSolicited)
	}
	if q.armed == armedAny && unseen > 0 || q.solicited != 0 && q.produced-q.solicited < unseen {
		q.fire()
	}
}

func (q *cq) fire() {
	q.armed = disarmed
	q.sequence++
	q.completions.file.post(&q.completions, le.AppendUint64(nil, q.userHandle))
}
