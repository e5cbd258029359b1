package connectx

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// A context is an open device after GET_CONTEXT. The model then replaces the
// program's descriptor with a sparse memfd, whose pages serve as the UARs.
type context struct {
	m     *model
	dev   *device
	id    int
	proc  *process
	inode inode
	// fd is the model's own description of the memfd. The program's holds an
	// flock, which its last close or munmap releases.
	fd        int
	isClosed  bool
	checkedAt uint64 // the pass in which isClosed was last looked up
	dead      bool   // its objects are gone

	objects     []*object // by handle
	lowestFree  int
	asyncFiles  []*eventFile // the first is the default
	cqeVersion  uint8
	pinned      uint64
	recordPages map[recordPageKey]*recordPage
	records     map[uint64]*process
	uarTable
}

const memfdSize = 1 << 40

type getContextResponse struct{ AsyncFD, CompVectors uint32 }

// getContext follows mlx5_ib_alloc_ucontext and set_ucontext_resp.
func getContext(c *call, _ *responseOnly, resp *getContextResponse) error {
	var req struct {
		Registers, LowLatency, Flags, CompMask uint32
		MaxCQEVersion                          uint8
		Reserved                               [7]byte
		LibCaps                                uint64
	}
	const flagDEVX, capDynamicUAR = 1, 2
	c.driverRequest(&req)
	req.Registers = (req.Registers + 1) &^ 1
	switch {
	case c.ctx != nil:
		return unix.EINVAL
	case c.dev.state == broken:
		return unix.EAGAIN
	case len(c.driverIn) != 8 && len(c.driverIn) < 16:
		return c.refuse(unix.EINVAL, "%d bytes of driver data", len(c.driverIn))
	case req.Flags&^flagDEVX != 0 || req.CompMask != 0 || req.Reserved != [7]byte{}:
		return c.refuse(unix.EOPNOTSUPP, "unknown flags or reserved fields are set")
	case req.LowLatency > req.Registers-1:
		return c.refuse(unix.EINVAL, "%d of %d registers are to have low latency", req.LowLatency, req.Registers)
	case req.Flags&flagDEVX != 0:
		return unix.EINVAL // as firmware without DEVX; libmlx5 asks again
	}
	config := &c.m.config
	x := &context{
		m: c.m, dev: c.dev, proc: c.proc, recordPages: map[recordPageKey]*recordPage{}, records: map[uint64]*process{},
		uarTable: uarTable{uars: map[uint32]*uar{}, offsets: map[uint64]*uar{}},
	}
	if !config.CQEVersion0 {
		x.cqeVersion = min(1, req.MaxCQEVersion)
	}
	answer := struct {
		QPs, RegisterSize, Registers, CacheLine      uint32
		SendWQEBytes, RecvWQEBytes                   uint16
		SendBlocks, RecvWRs, SRQWRs                  uint32
		Ports, _                                     uint16
		CompMask, Length                             uint32
		CQEVersion, Commands, MinInline, _           uint8
		_                                            uint64
		LogUARSize, UARsPerPage, DynamicRegisters, _ uint32
	}{
		QPs: maxQPs, CacheLine: 64, SendWQEBytes: maxSendWQEBytes, RecvWQEBytes: maxRecvWQEBytes,
		SendBlocks: maxQueueEntries, RecvWRs: maxQueueEntries, SRQWRs: maxQueueEntries, Ports: uint16(len(c.dev.ports)),
		Length: uint32(min(c.driverOut.length, 72)), CQEVersion: x.cqeVersion, Commands: 3,
		LogUARSize: uint32(log2(pageSize)), UARsPerPage: 1,
	}
	if !config.NoWriteCombining {
		answer.RegisterSize = 2 * registerHalf
	}
	if c.dev.layer == RoCE {
		answer.MinInline = 1
	}
	if req.LibCaps&capDynamicUAR == 0 || !config.dynamicUARs() {
		if req.Registers == 0 {
			return c.refuse(unix.EINVAL, "no registers are asked for")
		} else if req.Registers > maxStaticRegisters {
			return c.refuse(unix.ENOMEM, "%d registers are asked for", req.Registers)
		}
		x.allocateStaticUARs(int(req.Registers), int(req.LowLatency), len(c.driverIn) != 8)
		answer.Registers, answer.DynamicRegisters = req.Registers, dynamicRegisters
	}
	err := c.driverResponse(&answer)
	if err != nil {
		return err
	}
	c.m.reap()
	resp.CompVectors = completionQueues
	if c.route != routeMethod {
		fd, err := c.newEventFile(x, kindAsync)
		if err != nil {
			return err
		}
		resp.AsyncFD = uint32(fd)
	}
	return c.adopt(x)
}

// adopt puts the context's memfd in the place of the caller's descriptor.
func (c *call) adopt(x *context) (err error) {
	theirs, err := unix.MemfdCreate("infiniband-"+c.dev.name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return err
	}
	defer closeFD(theirs)
	x.fd, err = unix.Open(fmt.Sprintf("/proc/self/fd/%d", theirs), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	var st unix.Stat_t
	// At the end of a file that cannot grow, a write that the filter let through fails.
	for _, step := range []func() error{
		func() error { return unix.Ftruncate(theirs, memfdSize) },
		func() error { _, err := unix.Seek(theirs, memfdSize, 0); return err },
		func() error { _, err := unix.FcntlInt(uintptr(theirs), unix.F_ADD_SEALS, unix.F_SEAL_GROW); return err },
		func() error { return unix.Flock(theirs, unix.LOCK_EX) },
		func() error { return unix.Fstat(theirs, &st) },
		func() error { _, err := c.install(theirs, int(c.args[0])); return err },
	} {
		err = step()
		if err != nil {
			closeFD(x.fd)
			return err
		}
	}
	c.m.lastContext++
	x.id, x.inode, c.ctx = c.m.lastContext, inodeOf(&st), x
	c.m.contexts = append(c.m.contexts, x)
	c.m.files.Store(x.inode, x)
	go x.awaitClose()
	return nil
}

func closeFD(fd int) { _ = unix.Close(fd) }

func (x *context) awaitClose() {
	for unix.Flock(x.fd, unix.LOCK_EX) == unix.EINTR {
	}
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	x.isClosed = true
	x.release()
	closeFD(x.fd)
}

// closedNow asks the kernel. A program may reuse its memory as soon as it has
// closed the context, which can be before awaitClose wakes.
func (x *context) closedNow() bool {
	x.isClosed = x.isClosed || unix.Flock(x.fd, unix.LOCK_EX|unix.LOCK_NB) == nil
	x.checkedAt = x.m.pass
	return x.isClosed
}

// closed asks the kernel once in each pass of the device.
func (x *context) closed() bool {
	if x.checkedAt == x.m.pass {
		return x.isClosed
	}
	return x.closedNow()
}

// reap releases the contexts and event files that programs have closed.
func (m *model) reap() {
	m.reapEventFiles()
	for _, x := range slices.Clone(m.contexts) {
		if x.closedNow() {
			x.release()
		}
	}
}

func (x *context) release() {
	i := slices.Index(x.m.contexts, x)
	if i < 0 {
		return
	}
	leak := x.usage()
	delete(leak.Objects, kindUAR)
	if len(leak.Objects) > 0 && len(x.m.leaks) < maxKept {
		x.m.leaks = append(x.m.leaks, leak)
	}
	x.disassociate()
	x.m.contexts = slices.Delete(x.m.contexts, i, i+1)
	x.m.files.Delete(x.inode)
}

// disassociate destroys all that the context holds.
func (x *context) disassociate() {
	for _, kind := range []Kind{kindQP, kindAH, kindMW, kindMR, kindSRQ, kindCQ, kindPD, kindUAR} {
		for _, o := range x.objects {
			if o != nil && o.kind == kind {
				o.remove()
			}
		}
	}
	x.dead = true
	x.unmapUARs()
	if x.dev.state == removed {
		for _, f := range x.m.eventFiles {
			if f.ctx == x {
				f.hangUp()
			}
		}
	}
}

// usage leaves out the event files, which can outlive the context.
func (x *context) usage() Usage {
	u := Usage{Context: x.id, Device: x.dev.name, PID: x.proc.pid, Objects: map[Kind]int{}, PinnedBytes: int64(x.pinned)}
	for _, o := range x.objects {
		if o != nil {
			u.Objects[o.kind]++
		}
	}
	return u
}

func (m *model) counts() Counts {
	m.reap()
	counts := Counts{Total: Usage{Objects: map[Kind]int{}}}
	byContext := map[*context]Usage{}
	for _, x := range m.contexts {
		u := x.usage()
		byContext[x] = u
		counts.Contexts = append(counts.Contexts, u)
		counts.Total.PinnedBytes += u.PinnedBytes
		for kind, n := range u.Objects {
			counts.Total.Objects[kind] += n
		}
	}
	for _, f := range m.eventFiles {
		counts.Total.Objects[f.kind]++
		if u, open := byContext[f.ctx]; open {
			u.Objects[f.kind]++
		}
	}
	return counts
}

func (x *context) violation(format string, args ...any) {
	x.m.violation("%s, context %d: %s", x.dev.name, x.id, fmt.Sprintf(format, args...))
}
