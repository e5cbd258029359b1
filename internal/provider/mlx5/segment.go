package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/purerdma/purerdma/internal/provider"
)

// A work queue entry (WQE) is a run of segments of 16 bytes. A send ring counts
// in blocks of four segments, and each WQE starts a block.
const (
	segmentSize = 16
	blockSize   = 64

	// maxSegments is what the six bits of a WQE's size can say.
	maxSegments = 63
	// maxEntries keeps the device's 16-bit counters unambiguous.
	maxEntries = 1 << 15

	// invalidKey ends a receive's list of buffers.
	invalidKey = 0x100
	// inlineFlag marks a byte count that the data itself follows.
	inlineFlag = 1 << 31
	qpnMask    = 1<<24 - 1
)

// be32 and be64 convert to and from the device's byte order. Both supported
// architectures are little-endian.
func be32(v uint32) uint32 { return bits.ReverseBytes32(v) }
func be64(v uint64) uint64 { return bits.ReverseBytes64(v) }

// putSegment writes the segment at p from two numbers in host order.
func putSegment(p unsafe.Pointer, first, second uint64) {
	words := (*[2]uint64)(p)
	words[0], words[1] = be64(first), be64(second)
}

// putBuffer writes the segment for an SGE that is not empty. The device reads a
// count of zero as 2 GiB, which is also the only way to say that length.
func putBuffer(p unsafe.Pointer, sge *provider.SGE) {
	putSegment(p, uint64(sge.Length&^inlineFlag)<<32|uint64(sge.LKey), sge.Addr)
}

// putBuffers writes a receive's buffers into room bytes at p.
func putBuffers(p unsafe.Pointer, room uintptr, sges []provider.SGE) {
	var at uintptr
	for i := range sges {
		if sges[i].Length != 0 && at < room {
			putBuffer(unsafe.Add(p, at), &sges[i])
			at += segmentSize
		}
	}
	if at < room {
		putSegment(unsafe.Add(p, at), invalidKey, 0)
	}
}

// powerOfTwo returns the least power of two that is at least n.
func powerOfTwo(n uint64) uint64 { return 1 << bits.Len64(max(n, 1)-1) }

func alignUp(n, unit uint64) uint64 { return (n + unit - 1) / unit * unit }
