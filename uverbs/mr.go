package uverbs

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
)

// Access says what may be done to memory. The device may always read it locally.
type Access uint32

// The access flags. In an MR, remote writes and atomics need AccessLocalWrite too.
const (
	AccessLocalWrite Access = 1 << iota
	AccessRemoteWrite
	AccessRemoteRead
	AccessRemoteAtomic
	AccessMWBind
	AccessZeroBased // a window whose remote addresses start at zero
)

// String names the flags that are set.
func (a Access) String() string {
	return flagNames([]string{"LocalWrite", "RemoteWrite", "RemoteRead", "RemoteAtomic", "MWBind", "ZeroBased"}, uint32(a))
}

// SGE names a stretch of registered memory in a work request. The device
// checks it against the MR, so a wrong one fails the request and harms nothing.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// MR is registered memory.
type MR struct {
	driver provider.MR // first, as provider.Sends needs
	obj    object
	buf    []byte
	rkey   uint32
	pins   runtime.Pinner
}

// Register lets the device use buf, which may be a Go slice or a mapping of the
// caller's own. It stays pinned and reachable until the MR is closed, even if
// the caller drops both. Every page that it touches counts against
// RLIMIT_MEMLOCK. The kernel may refuse to let a device write to a shared
// mapping of a file on a disk.
func (pd *PD) Register(buf []byte, access Access) (*MR, error) {
	mr := &MR{buf: buf[:len(buf):len(buf)]}
	d := pd.obj.dev
	err := pd.create(&mr.obj, mr, abi.ObjectMR, func() error {
		switch {
		case len(buf) == 0:
			return invalid("the buffer is empty")
		case access >= AccessZeroBased:
			return invalid("access %v is not for an MR", access)
		case access&(AccessRemoteWrite|AccessRemoteAtomic) != 0 && access&AccessLocalWrite == 0:
			return invalid("access %v needs LocalWrite too", access)
		}
		mr.pins.Pin(&buf[0])
		info, err := d.conn.RegMR(pd.obj.handle, buf, uint32(access))
		if err != nil {
			mr.pins.Unpin()
			return d.explainRegister(err, buf, access)
		}
		mr.obj.handle, mr.rkey = info.Handle, info.RKey
		mr.driver = provider.MR{Addr: abi.Address(buf), LKey: info.LKey}
		d.registry.addPinned(pinnedSize(buf))
		return nil
	})
	if err != nil {
		return nil, err
	}
	return mr, nil
}

// pinnedSize returns the size of the whole pages that buf touches.
func pinnedSize(buf []byte) int64 {
	page := uint64(os.Getpagesize())
	return int64((abi.Address(buf)%page + uint64(len(buf)) + page - 1) / page * page)
}

func (r *registry) addPinned(n int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pinned += n
}

// explainRegister adds the cause that the process's state shows, if it shows one.
func (d *Device) explainRegister(err error, buf []byte, access Access) error {
	var cause error
	switch {
	case errors.Is(err, sys.EFAULT):
		cause = sys.ExplainFault(abi.Address(buf), uint64(len(buf)), access&(AccessLocalWrite|AccessMWBind) != 0)
	// The kernel says EPERM for a limit of zero, and ENOMEM for any other.
	case errors.Is(err, sys.ENOMEM), errors.Is(err, sys.EPERM):
		cause = sys.MemlockShortage(pinnedSize(buf), d.Stats().PinnedBytes)
	}
	if cause == nil {
		return fmt.Errorf("register %d bytes: %w", len(buf), d.explainShortage(err, abi.ObjectMR))
	}
	return fmt.Errorf("register %d bytes: %w: %w", len(buf), err, cause)
}

// Bytes returns the registered slice.
func (mr *MR) Bytes() []byte { return mr.buf }

// Addr returns the address by which requests, ours and the peer's, name the
// first byte.
func (mr *MR) Addr() uint64 { return mr.driver.Addr }

// LKey returns the key for local requests.
func (mr *MR) LKey() uint32 { return mr.driver.LKey }

// RKey returns the key for the peer's requests.
func (mr *MR) RKey() uint32 { return mr.rkey }

// SGE names length bytes of the MR, from offset on.
func (mr *MR) SGE(offset, length int) (SGE, error) {
	if offset < 0 || length < 0 || length > len(mr.buf)-offset || uint64(length) > math.MaxUint32 {
		return SGE{}, mr.obj.failure("make an SGE",
			invalid("%d bytes at offset %d do not fit an MR of %d", length, offset, len(mr.buf)))
	}
	return SGE{mr.Addr() + uint64(offset), uint32(length), mr.driver.LKey}, nil
}

// Close deregisters the memory. Once it returns nil the device no longer
// touches it, and requests that still name it fail. It may fail while a
// memory window is bound to the MR.
func (mr *MR) Close() error { return mr.obj.Close() }

func (mr *MR) destroy() error {
	err := mr.obj.destroyHandle()
	if errors.Is(err, sys.EBUSY) {
		return fmt.Errorf("a memory window is still bound to it: %w", sys.EBUSY)
	}
	if err == nil {
		mr.pins.Unpin()
	}
	return err
}

func (mr *MR) release() { mr.obj.dev.registry.addPinned(-pinnedSize(mr.buf)) }
