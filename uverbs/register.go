package uverbs

import (
	"errors"
	"fmt"
	"math"
	"net"
	"os"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// Register lets the device use buf, which may be a Go slice or a mapping of the
// caller's own. It stays pinned and reachable until the MR is closed, even if
// the caller drops both. Every page that it touches counts against
// RLIMIT_MEMLOCK. The kernel may refuse to let a device write to a shared
// mapping of a file on a disk.
func (pd *PD) Register(buf []byte, access Access) (*MR, error) {
	return pd.register(buf, len(buf), access, func(mr *MR) (abi.MRInfo, error) {
		mr.driver.Addr = abi.Address(mr.buf)
		return pd.obj.dev.conn.RegMR(pd.obj.handle, mr.buf, mr.Addr(), uint32(access))
	})
}

// RegisterAt is [PD.Register] for an MR whose first byte requests name by addr,
// so that the peer learns no address of this process. addr must lie as far into
// a page as buf does: zero suits a buffer that starts a page.
func (pd *PD) RegisterAt(buf []byte, addr uint64, access Access) (*MR, error) {
	return pd.register(buf, len(buf), access, func(mr *MR) (abi.MRInfo, error) {
		if err := mr.place(addr, abi.Address(mr.buf)); err != nil {
			return abi.MRInfo{}, err
		}
		return pd.obj.dev.conn.RegMR(pd.obj.handle, mr.buf, addr, uint32(access))
	})
}

// RegisterDMABuf registers length bytes of a dma-buf from offset on, at the address
// addr, which must lie as far into a page as offset does. That is how a device
// reaches a GPU's memory. The CPU never touches it, and [MR.Bytes] is nil. The
// caller may close fd afterwards. A device that takes no dma-buf gives
// [errors.ErrUnsupported].
func (pd *PD) RegisterDMABuf(fd int, offset uint64, length int, addr uint64, access Access) (*MR, error) {
	return pd.register(nil, length, access, func(mr *MR) (abi.MRInfo, error) {
		if err := errors.Join(mr.place(addr, offset), checkRange("descriptor", fd, 0, math.MaxInt32)); err != nil {
			return abi.MRInfo{}, err
		}
		info, err := pd.obj.dev.conn.RegDMABuf(pd.obj.handle, fd, offset, uint64(length), addr, uint32(access))
		if err == sys.EINVAL || err == sys.EBADF {
			err = fmt.Errorf("%w, for offset %d of descriptor %d, which must be a dma-buf that holds the range", err, offset, fd)
		}
		return info, err
	})
}

// Reregister replaces old, an MR of the same device, with one as [PD.Register]
// would make, and closes old. The device changes only what differs, which is
// quicker than closing and registering, and the keys may change. With old's own
// bytes the address stays. After an error old is still open, but a device may have
// disabled it. A change that the device cannot make gives [errors.ErrUnsupported].
func (pd *PD) Reregister(old *MR, buf []byte, access Access) (*MR, error) {
	return pd.register(buf, len(buf), access, func(mr *MR) (abi.MRInfo, error) {
		if old == nil || old.obj.dev != pd.obj.dev || old.buf == nil {
			return abi.MRInfo{}, invalid("the old MR must be one of this device, and no dma-buf")
		}
		old.obj.control.Lock()
		defer old.obj.control.Unlock()
		if old.obj.closed.Load() {
			return abi.MRInfo{}, fmt.Errorf("the old MR: %w", net.ErrClosed)
		}
		var flags abi.ReregFlags
		mr.driver.Addr = old.Addr()
		if &mr.buf[0] != &old.buf[0] || mr.size != old.size {
			flags, mr.driver.Addr = abi.ReregMemory, abi.Address(mr.buf)
		}
		if pd != old.pd {
			flags |= abi.ReregPD
		}
		if access != old.access || flags == 0 {
			flags |= abi.ReregAccess
		}
		keys, err := pd.obj.dev.conn.ReregMR(old.obj.handle, flags, pd.obj.handle, mr.buf, uint32(access))
		if err == nil {
			old.pins.Unpin()
			old.obj.retire()
		}
		return abi.MRInfo{Handle: old.obj.handle, LKey: keys.LKey, RKey: keys.RKey}, err
	})
}

// register makes an MR by calling command, which also sets its address.
func (pd *PD) register(buf []byte, size int, access Access, command func(*MR) (abi.MRInfo, error)) (*MR, error) {
	mr := &MR{pd: pd, buf: buf[:len(buf):len(buf)], size: size, access: access}
	err := pd.create(&mr.obj, mr, abi.ObjectMR, func() error {
		switch {
		case size <= 0:
			return invalid("the buffer is empty")
		case access&^mrAccess != 0:
			return invalid("access %v is not for an MR", access)
		case access&(AccessRemoteWrite|AccessRemoteAtomic) != 0 && access&AccessLocalWrite == 0:
			return invalid("access %v needs LocalWrite too", access)
		}
		if buf != nil {
			mr.pins.Pin(&buf[0])
		}
		info, err := command(mr)
		if err != nil {
			mr.pins.Unpin()
			return fmt.Errorf("register %d bytes: %w", size, mr.explain(err))
		}
		mr.obj.handle, mr.driver.LKey, mr.rkey = info.Handle, info.LKey, info.RKey
		pd.obj.dev.registry.addPinned(mr.pinned())
		return nil
	})
	if err != nil {
		return nil, err
	}
	return mr, nil
}

// place gives the MR the address addr, for memory that begins at start.
func (mr *MR) place(addr, start uint64) error {
	page := uint64(os.Getpagesize())
	switch {
	case addr%page != start%page:
		return invalid("address %#x is %d bytes into a page, and the memory %d", addr, addr%page, start%page)
	case addr+uint64(mr.size) < addr:
		return invalid("they pass the end of the address space from %#x", addr)
	}
	mr.driver.Addr = addr
	return nil
}

// explain adds to the kernel's refusal the cause that can be checked, if there is one.
func (mr *MR) explain(err error) error {
	d := mr.obj.dev
	var cause error
	switch {
	case err == sys.EFAULT && mr.buf != nil:
		cause = sys.ExplainFault(abi.Address(mr.buf), uint64(mr.size), mr.access&(AccessLocalWrite|AccessMWBind) != 0)
	// The kernel says EPERM for a limit of zero, and ENOMEM for any other.
	case (err == sys.ENOMEM || err == sys.EPERM) && mr.pinned() > 0:
		cause = sys.MemlockShortage(mr.pinned(), d.Stats().PinnedBytes)
	case err == sys.EPROTONOSUPPORT:
		cause = fmt.Errorf("%w: the kernel has no such command for this device", errors.ErrUnsupported)
	case (err == sys.EINVAL || err == sys.EOPNOTSUPP) && mr.access&AccessOnDemand != 0:
		if has, queryErr := d.conn.HasODP(); queryErr == nil && !has {
			cause = fmt.Errorf("%w: the device has no on-demand paging", errors.ErrUnsupported)
		}
	}
	if cause == nil {
		return d.explainShortage(err, abi.ObjectMR)
	}
	return fmt.Errorf("%w: %w", err, cause)
}
