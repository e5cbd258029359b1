package mlx5

import (
	"fmt"
	"math"
	"os"
	"slices"
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// A user access region (UAR) is 4 KiB of the device's registers. A page of the
// host holds one or more.
const (
	uarSize          = 4096
	armOffset        = 0x20
	registersOffset  = 0x800
	registersPerUAR  = 2 // that a QP may use
	registerIndexes  = 4 // in each UAR, as the kernel numbers them
	sharedRegisters  = 12
	fewestRegisters  = 16
	mapCommandOffset = 8 // the bit of a page number at which its command starts
)

// register is where a QP rings its doorbell.
type register struct {
	// address is that of the half to write next. BlueFlame alternates between two
	// halves, so that the stores of one WQE never combine with those of the next.
	address uintptr
	// half is zero without BlueFlame. Then the register never changes, and a
	// doorbell is one store, which needs no lock.
	half uintptr
	// shared says that several QPs may use the halves, under mu.
	shared bool
	mu     sync.Mutex

	uar   uint32 // the device's number for a dynamic UAR
	users int    // guarded by uars.mu

	// Registers of different lanes are written at once, so each has a cache line.
	_ [80]byte
}

// uars holds a context's UARs. Dynamic ones are allocated by ioctl as QPs need
// them, and a QP is told its UAR. Static ones come with the context, and the
// kernel chooses each QP's register.
type uars struct {
	conn         *abi.Conn
	static       bool
	blueFlame    bool
	perPage      int
	registerSize uintptr
	// plain has no BlueFlame. Its UAR also arms every CQ.
	plain register
	arm   uintptr

	mu        sync.Mutex
	pages     [][]byte
	registers []*register
}

// registerCounts returns how many registers a context asks for, and how many of
// those are for one QP each.
func registerCounts(pageSize int) (total, private int) {
	total = max(fewestRegisters, pageSize/uarSize*registersPerUAR)
	return total, total - sharedRegisters
}

func (u *uars) open(conn *abi.Conn, resp *contextResp, blueFlame bool) error {
	u.conn, u.static = conn, resp.TotBfregs != 0
	u.perPage, u.registerSize = max(int(resp.NumUARsPerPage), 1), uintptr(resp.BFRegSize)
	u.blueFlame = blueFlame && u.registerSize >= 2*blockSize
	if u.perPage*uarSize > os.Getpagesize() || registersOffset+registersPerUAR*u.registerSize > uarSize ||
		u.registerSize&(u.registerSize-1) != 0 {
		return fmt.Errorf("the kernel reports %d UARs in a page and registers of %d bytes, which do not fit",
			u.perPage, u.registerSize)
	}
	var err error
	if u.static {
		err = u.mapStatic(int(resp.TotBfregs))
	} else {
		u.plain.uar, err = u.allocate(abi.UARUncached)
	}
	if err != nil {
		return err
	}
	if u.plain.uar > math.MaxUint16 {
		return fmt.Errorf("the device gave UAR %d, and a CQ can name only the first 65,536", u.plain.uar)
	}
	first := uintptr(abi.Address(u.pages[0]))
	u.plain.address, u.arm = first+registersOffset, first+armOffset
	return nil
}

func (u *uars) mapStatic(registers int) error {
	command := uint64(mapUncached)
	if u.blueFlame {
		command = mapCombining
	}
	for page := uint64(0); len(u.registers) < registers; page++ {
		err := u.mapPage((command<<mapCommandOffset | page) * uint64(os.Getpagesize()))
		if err != nil {
			return err
		}
		u.addRegisters(0, true)
	}
	// The kernel gives this one to any number of QPs that must not use BlueFlame.
	u.registers[0].half, u.registers[0].shared = 0, false
	return nil
}

// allocate maps a new page of UARs, and returns the number of its first.
func (u *uars) allocate(kind abi.UARType) (uint32, error) {
	uar, err := u.conn.AllocUAR(kind)
	if err != nil {
		return 0, fmt.Errorf("allocate a UAR: %w", err)
	}
	err = u.mapPage(uar.Offset)
	if err != nil {
		_ = u.conn.DestroyUAR(uar.Handle) // at worst it stays until the context ends
	}
	return uar.PageID, err
}

func (u *uars) mapPage(offset uint64) error {
	page, err := sys.MapRegisters(u.conn.FD(), offset, os.Getpagesize())
	if err != nil {
		return fmt.Errorf("map a UAR: %w", err)
	}
	u.pages = append(u.pages, page)
	return nil
}

// addRegisters adds those of the page that was mapped last.
func (u *uars) addRegisters(firstUAR uint32, shared bool) {
	page := uintptr(abi.Address(u.pages[len(u.pages)-1]))
	for uar := range uintptr(u.perPage) {
		for i := range uintptr(registersPerUAR) {
			r := &register{address: page + uar*uarSize + registersOffset + i*u.registerSize, uar: firstUAR + uint32(uar)}
			if u.blueFlame {
				r.half, r.shared = u.registerSize/2, shared
			}
			u.registers = append(u.registers, r)
		}
	}
}

// byIndex returns the static register that the kernel chose, or nil if there is
// no such register.
func (u *uars) byIndex(index uint32) *register {
	uar, within := index/registerIndexes, index%registerIndexes
	if within >= registersPerUAR || uar >= uint32(len(u.registers)/registersPerUAR) {
		return nil
	}
	return u.registers[uar*registersPerUAR+within]
}

// get chooses a dynamic register: a private one while they last, and then the
// shared one with the fewest QPs.
func (u *uars) get() *register {
	u.mu.Lock()
	defer u.mu.Unlock()
	r := &u.plain
	if u.blueFlame {
		_, private := registerCounts(os.Getpagesize())
		shared := slices.IndexFunc(u.registers, func(r *register) bool { return r.shared })
		idle := slices.ContainsFunc(u.registers, func(r *register) bool { return r.users == 0 })
		if !idle && (shared < 0 || len(u.registers)-shared < sharedRegisters) {
			// A function has few UARs, above all a virtual one. When they run out the
			// QP shares one of the existing registers.
			uar, err := u.allocate(abi.UARBlueFlame)
			if err == nil {
				u.addRegisters(uar, len(u.registers) >= private)
			}
		}
		for _, other := range u.registers {
			if (other.shared || other.users == 0) && (r == &u.plain || other.users < r.users) {
				r = other
			}
		}
	}
	r.users++
	return r
}

// put takes back a register from get.
func (u *uars) put(r *register) {
	u.mu.Lock()
	defer u.mu.Unlock()
	r.users--
}

// release unmaps the pages. The kernel frees the UARs with the context.
func (u *uars) release() {
	for _, page := range u.pages {
		sys.Unmap(page)
	}
	u.pages = nil
}
