package mlx5

import (
	"github.com/purerdma/purerdma/internal/provider"
)

// A bind or an invalidation is a user memory registration (UMR) request. Its
// first block says which fields of a key change, its second holds their values,
// and a third, for a bind that is not empty, names the MR.
const (
	umrCheckQPN  = 1 << 3
	umrHasOffset = 1 << 4
	umrCheckFree = 1 << 5
	umrInline    = 1 << 7

	changeLength = 1 << 0
	changeStart  = 1 << 6
	changeKey    = 1 << 13
	changeQPN    = 1 << 14
	changeAccess = 0xf << 18
	changeFree   = 1 << 29

	keyIsFree = 1 << 6
	// keyAccessShift moves the four rights of enum ib_access_flags, whose remote
	// write comes before remote read, to a key's, where it comes after.
	keyAccessShift = 3

	accessLocalWrite  = 1 << 0
	accessRemoteWrite = 1 << 1
	accessRemoteRead  = 1 << 2
	accessAtomic      = 1 << 3
	accessZeroBased   = 1 << 5

	maxWindow = 1 << 31
)

var errLongWindow = invalid("this device binds a window to at most 2 GiB")

// putKeyChange writes a bind or a local invalidation after the control segment at
// start. It returns the key that changes and the WQE's size, which is zero if the
// window is too long.
func (s *sendQueue) putKeyChange(start uintptr, qpn uint32, r *provider.Send) (key uint32, size uintptr) {
	// An invalidation is an empty bind of a window of type 2.
	bind, ownedByQP := provider.Bind{Key: r.RKey}, true
	if r.Op == provider.OpBindMW {
		bind, ownedByQP = *r.Bind, r.Bind.MW.Type == mwType2
	}
	length := uint64(bind.Length)
	if length > maxWindow {
		return 0, 0
	}
	size = 2 * blockSize
	if length > 0 {
		size += blockSize
	}
	for offset := uintptr(segmentSize); offset < size; offset += segmentSize {
		putSegment(s.at(start+offset), 0, 0)
	}
	request, values, target := start+segmentSize, start+blockSize, start+2*blockSize
	flags, change := uint64(umrInline|umrHasOffset), uint64(changeFree|changeKey)
	owner, tag := uint64(qpnMask), uint64(bind.NewKey&0xff)
	if ownedByQP {
		change |= changeQPN
	}
	if length == 0 {
		if ownedByQP {
			flags |= umrCheckQPN
		}
		putSegment(s.at(request), flags<<56, change)
		putSegment(s.at(values), keyIsFree<<56|owner<<8|tag, 0)
		return bind.Key, size
	}
	if ownedByQP {
		flags, owner = flags|umrCheckFree, uint64(qpn)
	}
	address := bind.MR.Addr + uint64(bind.Offset)
	first := address
	if bind.Access&accessZeroBased != 0 {
		first = 0
	}
	putSegment(s.at(request), flags<<56|blockSize/segmentSize<<16, change|changeLength|changeStart|changeAccess)
	putSegment(s.at(values), keyAccess(bind.Access)<<40|owner<<8|tag, 0)
	putSegment(s.at(values+segmentSize), first, length)
	putSegment(s.at(target), length<<32|uint64(bind.MR.LKey), address)
	return bind.Key, size
}

func keyAccess(access uint32) uint64 {
	rights := access&(accessLocalWrite|accessAtomic) | access&accessRemoteWrite<<1 | access&accessRemoteRead>>1
	return uint64(rights) << keyAccessShift
}
