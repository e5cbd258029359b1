package connectx

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Commands are in the host's byte order, and what the device reads and writes is big-endian.
var (
	le = binary.LittleEndian
	be = binary.BigEndian
)

var pageSize = uint64(os.Getpagesize())

const maxIovecs = 1024

// A process is an address space that the model reaches by its thread group's id.
type process struct {
	pid     int
	pinned  uint64 // bytes
	objects int    // in the contexts that it made
}

// An extent is a range of a process's memory.
type extent struct{ addr, length uint64 }

// transfer copies between b and the extents, in their order.
func (p *process) transfer(write bool, b []byte, extents ...extent) error {
	move := unix.ProcessVMReadv
	if write {
		move = unix.ProcessVMWritev
	}
	for len(extents) > 0 {
		remote := make([]unix.RemoteIovec, min(len(extents), maxIovecs))
		size := 0
		for i := range remote {
			remote[i] = unix.RemoteIovec{Base: uintptr(extents[i].addr), Len: int(extents[i].length)}
			size += remote[i].Len
		}
		if size > 0 {
			local := []unix.Iovec{{Base: &b[0]}}
			local[0].SetLen(size)
			n, err := move(p.pid, local, remote, 0)
			if err != nil {
				return err
			} else if n != size {
				return unix.EFAULT
			}
		}
		b, extents = b[size:], extents[len(remote):]
	}
	return nil
}

func (p *process) read(addr uint64, length int) ([]byte, error) {
	b := make([]byte, length)
	return b, p.transfer(false, b, extent{addr, uint64(length)})
}

func (p *process) write(addr uint64, b []byte) error {
	return p.transfer(true, b, extent{addr, uint64(len(b))})
}

// processOf returns the process of a thread. likely may be nil.
func (m *model) processOf(tid int, likely *process) *process {
	if likely != nil && unix.Tgkill(likely.pid, tid, 0) == nil {
		return likely
	}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", tid))
	_, rest, _ := strings.Cut(string(status), "\nTgid:")
	pid := tid
	_, _ = fmt.Sscan(rest, &pid) // a thread that has gone fails at its first access
	if m.processes[pid] == nil {
		m.processes[pid] = &process{pid: pid}
	}
	return m.processes[pid]
}

// A umem is memory that the kernel would have pinned. The model only follows its addresses.
type umem struct {
	extent
	ctx  *context
	proc *process
	size uint64 // what is pinned, in whole pages

	writable bool
	onDemand bool
	dmaBuf   *os.File // if set, the extent is a range of this file
}

// pin follows ib_umem_get.
func (c *call) pin(addr, length uint64, writable bool) (*umem, error) {
	start, end := addr&^(pageSize-1), (addr+length+pageSize-1)&^(pageSize-1)
	if addr+length < addr || end < addr+length {
		return nil, unix.EINVAL
	}
	limit := c.memlockLimit()
	switch size := end - start; {
	case limit == 0:
		return nil, unix.EPERM
	case size == 0 || size/pageSize >= 1<<32:
		return nil, unix.EINVAL
	case c.proc.pinned+size > limit:
		return nil, unix.ENOMEM
	case !c.proc.mapped(start, end, writable):
		return nil, unix.EFAULT
	}
	u := &umem{extent: extent{addr, length}, ctx: c.ctx, proc: c.proc, size: end - start, writable: writable}
	u.proc.pinned += u.size
	u.ctx.pinned += u.size
	return u, nil
}

func (u *umem) unpin() {
	if u == nil {
		return
	}
	u.proc.pinned -= u.size
	u.ctx.pinned -= u.size
	if u.dmaBuf != nil {
		_ = u.dmaBuf.Close()
	}
}

// privileged follows capable(), for which only the first user namespace counts.
func (c *call) privileged(capability int) bool {
	const firstUserNamespace = "user:[4026531837]"
	namespace, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/user", c.tid))
	return namespace == firstUserNamespace && hasCapabilities(int(c.tid), capability)
}

func (c *call) memlockLimit() uint64 {
	if c.m.config.NoMemlock || c.privileged(unix.CAP_IPC_LOCK) {
		return unix.RLIM_INFINITY
	}
	// prlimit would need CAP_SYS_RESOURCE for another user's process.
	limits, _ := os.ReadFile(fmt.Sprintf("/proc/%d/limits", c.tid))
	_, rest, _ := strings.Cut(string(limits), "Max locked memory")
	limit := uint64(unix.RLIM_INFINITY)
	_, _ = fmt.Sscan(rest, &limit) // fails on "unlimited"
	return limit
}

// mapped reports whether the process may read, or write, the whole range.
func (p *process) mapped(start, end uint64, writable bool) bool {
	maps, err := os.Open(fmt.Sprintf("/proc/%d/maps", p.pid))
	if err != nil {
		return false
	}
	defer maps.Close()
	need := 0 // the index in "rw", and the bit of PROCMAP_QUERY's flags
	if writable {
		need = 1
	}
	// The query, from Linux 6.11 on, saves reading thousands of lines for each object.
	const procmapQuery = 0xc0686611
	for start < end {
		query := struct {
			size, flags, addr, start, end uint64
			_                             [8]uint64
		}{size: 104, flags: 1 << need, addr: start}
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, maps.Fd(), procmapQuery, uintptr(unsafe.Pointer(&query)))
		if errno != 0 {
			break
		}
		start = query.end
	}
	for lines := bufio.NewScanner(maps); start < end && lines.Scan(); {
		first, rest, _ := strings.Cut(lines.Text(), "-")
		last, permissions, _ := strings.Cut(rest, " ")
		from, _ := strconv.ParseUint(first, 16, 64)
		to, _ := strconv.ParseUint(last, 16, 64)
		if from <= start && start < to && permissions[need] != '-' {
			start = to
		}
	}
	if start < end {
		return false
	}
	_, err = p.read(end-1, 1) // a mapping can reach beyond the end of its file
	return err == nil
}

// dma is the device's access to pinned memory, and reports whether it took place.
func (u *umem) dma(write bool, b []byte, extents ...extent) bool {
	if u.ctx.closed() {
		return false
	}
	if u.dmaBuf != nil { // which holds only payloads, and so has one extent
		return u.transferDMABuf(write, b, extents[0].addr) == nil
	}
	err := u.proc.transfer(write, b, extents...)
	if err == unix.EFAULT && !u.onDemand && !u.ctx.closedNow() {
		u.ctx.violation("memory at %#x was unmapped or protected while the device was using it", extents[0].addr)
	}
	return err == nil
}

// readRing reads from a ring of size bytes at offset base, going round its end.
func (u *umem) readRing(base, size, offset, length uint64) ([]byte, bool) {
	b := make([]byte, length)
	offset %= size
	first := min(length, size-offset)
	return b, u.dma(false, b, extent{u.addr + base + offset, first}, extent{u.addr + base, length - first})
}

// A recordPage holds doorbell records. The kernel pins it once for each context and address.
type recordPage struct {
	*umem
	users int
	copy  []byte // as of the scan numbered below
	scan  uint64
}

type recordPageKey struct {
	proc *process
	addr uint64
}

// A record is a queue's doorbell record: two big-endian words.
type record struct {
	page   *recordPage
	addr   uint64
	traced [2]uint32
}

// pinRecord follows mlx5_ib_db_map_user.
func (c *call) pinRecord(addr, alignment uint64) (*record, error) {
	key := recordPageKey{c.proc, addr &^ (pageSize - 1)}
	if addr%alignment != 0 {
		return nil, c.refuse(unix.EINVAL, "the doorbell record at %#x is not aligned to %d bytes", addr, alignment)
	}
	if c.ctx.records[addr] == c.proc {
		return nil, c.refuse(unix.EINVAL, "the doorbell record at %#x belongs to another queue", addr)
	}
	page := c.ctx.recordPages[key]
	if page == nil {
		u, err := c.pin(key.addr, pageSize, false)
		if err != nil {
			return nil, err
		}
		page = &recordPage{umem: u}
		c.ctx.recordPages[key] = page
	}
	page.users++
	c.ctx.records[addr] = c.proc
	return &record{page: page, addr: addr}, nil
}

func (r *record) unpin() {
	page := r.page
	delete(page.ctx.records, r.addr)
	page.users--
	if page.users == 0 {
		page.unpin()
		delete(page.ctx.recordPages, recordPageKey{page.proc, page.addr})
	}
}

// load reads a word until two reads agree, since process_vm_readv may copy a word
// byte by byte while the program stores it.
func (r *record) load(word uint64) (uint32, bool) {
	var b [8]byte
	for {
		at := extent{r.addr + 4*word, 4}
		if !r.page.dma(false, b[:], at, at) {
			return 0, false
		}
		if be.Uint32(b[:]) == be.Uint32(b[4:]) {
			return be.Uint32(b[:]), true
		}
	}
}

// peek reads a word from a copy of the page that is made once in each scan.
// The value may be torn, so it only tells whether to load the word.
func (r *record) peek(word, scan uint64) uint32 {
	page := r.page
	if page.scan != scan {
		if page.copy == nil {
			page.copy = make([]byte, pageSize)
		}
		page.scan = scan
		page.dma(false, page.copy, page.extent)
	}
	return be.Uint32(page.copy[r.addr-page.addr+4*word:])
}
