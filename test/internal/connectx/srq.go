package connectx

import "golang.org/x/sys/unix"

type srq struct {
	object
	number          uint32
	pd              *pd
	ring            *umem
	entries, stride uint32
	maxSGE, limit   uint32
	record          *record

	next    uint32 // the entry that the device takes next from the linked list
	fetched uint16 // the record as last read
	posted  []recvWQE
	owned   []bool // by entry: it is in posted
}

type (
	srqRequest struct {
		_, UserHandle            uint64
		PD, MaxWR, MaxSGE, Limit uint32
	}
	srqResponse struct{ Handle, MaxWR, MaxSGE, _ uint32 }
)

// createSRQ follows mlx5_ib_create_srq, which derives the ring's size from the
// request and does not arm the limit.
func createSRQ(c *call, req *srqRequest, resp *srqResponse) (err error) {
	s := &srq{maxSGE: req.MaxSGE}
	s.userHandle = req.UserHandle
	s.pd, err = lookup[pd](c, kindPD, req.PD)
	if err != nil {
		return err
	}
	// The kernel lets one SGE more through, for which the stride exceeds the firmware's limit.
	if req.MaxWR >= maxQueueEntries || req.MaxSGE >= maxRecvWQEBytes/segmentSize {
		return unix.EINVAL
	}
	s.entries, s.stride = roundUpToPowerOfTwo(req.MaxWR+1), max(32, roundUpToPowerOfTwo(segmentSize*(1+req.MaxSGE)))
	var driver struct {
		Ring, Record                       uint64
		Flags, Reserved0, Index, Reserved1 uint32
	}
	switch clean := c.driverRequest(&driver); {
	case !clean || driver.Reserved0 != 0 || driver.Reserved1 != 0:
		return c.refuse(unix.EINVAL, "reserved fields are set")
	case len(c.driverIn) < 16:
		return c.refuse(unix.EFAULT, "%d bytes of driver data", len(c.driverIn))
	case driver.Ring%64 != 0:
		return c.refuse(unix.EINVAL, "the ring at %#x is not aligned to 64 bytes", driver.Ring)
	}
	s.ring, err = c.pin(driver.Ring, uint64(s.entries*s.stride), false)
	if err != nil {
		return err
	}
	s.record, err = c.pinRecord(driver.Record, 4)
	if err != nil {
		s.ring.unpin()
		return err
	}
	s.free = func() {
		s.ring.unpin()
		s.record.unpin()
	}
	c.dev.lastSRQN++
	s.number, s.owned = c.dev.lastSRQN&indexMask, make([]bool, s.entries)
	err = c.driverResponse([2]uint32{s.number})
	if err != nil {
		s.free()
		return err
	}
	*resp = srqResponse{Handle: c.add(&s.object, kindSRQ, s, &s.pd.object), MaxWR: s.entries - 1, MaxSGE: s.maxSGE}
	return nil
}

func modifySRQ(c *call, req *struct{ Handle, Mask, MaxWR, Limit uint32 }, _ *nothing) error {
	const maskMaxWR, maskLimit = 1, 2
	s, err := lookup[srq](c, kindSRQ, req.Handle)
	if err != nil {
		return err
	}
	if req.Mask&maskMaxWR != 0 || req.Mask&maskLimit != 0 && req.Limit >= s.entries {
		return unix.EINVAL
	}
	if req.Mask&maskLimit != 0 {
		s.limit = req.Limit
	}
	return nil
}

func querySRQ(c *call, req *handleRequest, resp *struct{ MaxWR, MaxSGE, Limit, _ uint32 }) error {
	s, err := lookup[srq](c, kindSRQ, req.Handle)
	if err == nil {
		resp.MaxWR, resp.MaxSGE, resp.Limit = s.entries-1, s.maxSGE, s.limit
	}
	return err
}

// fetch follows the list for as many entries as the record has advanced.
func (s *srq) fetch() {
	counter, ok := s.record.load(0)
	for ; ok && s.fetched != uint16(counter); s.fetched++ {
		if s.next >= s.entries || s.owned[s.next] || len(s.posted) == int(s.entries)-1 {
			s.ctx.violation("SRQ %#x: the list leads to entry %d of %d, which is not free", s.number, s.next, s.entries)
			s.fetched = uint16(counter)
			return
		}
		b, ok := s.ring.readRing(0, s.ring.length, uint64(s.next*s.stride), uint64(s.stride))
		if !ok {
			return
		}
		s.ctx.trace(Event{Kind: EventSRQWQE, Number: s.number, Index: s.next, Data: b})
		s.posted = append(s.posted, recvWQE{uint16(s.next), scatterList(b[segmentSize:][:max(s.maxSGE, 1)*segmentSize])})
		s.owned[s.next] = true
		s.next = uint32(be.Uint16(b[2:]))
	}
}

func (s *srq) take() (w recvWQE, ok bool) {
	if len(s.posted) <= int(s.limit) {
		s.fetch()
	}
	if len(s.posted) == 0 {
		return w, false
	}
	w, s.posted = s.posted[0], s.posted[1:]
	s.owned[w.index] = false
	if len(s.posted) < int(s.limit) {
		s.limit = 0
		s.raise(eventSRQLimitReached)
	}
	return w, true
}
