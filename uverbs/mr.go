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
	// AccessOnDemand registers an MR without pinning it: the device faults its
	// pages in. A device without on-demand paging gives [errors.ErrUnsupported].
	AccessOnDemand
	// AccessRelaxedOrdering lets the device's writes to an MR reach memory out of
	// order, so that only a completion tells that data has arrived. A device
	// that cannot do so ignores it.
	AccessRelaxedOrdering Access = 1 << 20

	mrAccess = AccessLocalWrite | AccessRemoteWrite | AccessRemoteRead | AccessRemoteAtomic | AccessMWBind |
		AccessOnDemand | AccessRelaxedOrdering
)

// String names the flags that are set.
func (a Access) String() string {
	return flagNames([]string{
		"LocalWrite", "RemoteWrite", "RemoteRead", "RemoteAtomic", "MWBind", "ZeroBased", "OnDemand", 20: "RelaxedOrdering",
	}, uint32(a))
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
	pd     *PD
	buf    []byte // nil for a dma-buf
	size   int
	access Access
	rkey   uint32
	pins   runtime.Pinner
}

// pinned returns what the MR counts against RLIMIT_MEMLOCK: the whole pages that it touches.
func (mr *MR) pinned() int64 {
	if mr.buf == nil || mr.access&AccessOnDemand != 0 {
		return 0
	}
	page := uint64(os.Getpagesize())
	return int64((abi.Address(mr.buf)%page + uint64(mr.size) + page - 1) / page * page)
}

func (r *registry) addPinned(n int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pinned += n
}

// Len returns the number of bytes that are registered.
func (mr *MR) Len() int { return mr.size }

// Bytes returns the registered slice, which is nil for a dma-buf.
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
	if offset < 0 || length < 0 || length > mr.size-offset || uint64(length) > math.MaxUint32 {
		return SGE{}, mr.obj.failure("make an SGE",
			invalid("%d bytes at offset %d do not fit an MR of %d", length, offset, mr.size))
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

func (mr *MR) release() { mr.obj.dev.registry.addPinned(-mr.pinned()) }
