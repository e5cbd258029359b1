package rxe

import (
	"sync/atomic"
	"unsafe"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// ring is a queue shared with the kernel. Indices are stored masked, equal
// ones mean empty, and so one slot stays unused. Go's atomics give the acquire
// and release ordering that the kernel pairs with.
type ring struct {
	mapping []byte
	header  *ringHeader
	slots   unsafe.Pointer
	shift   uint32
	mask    uint32

	// On a ring that we fill: the next slot to stage, and the consumer index
	// as last read. The shared one is read only when this says "full".
	next, consumed uint32
}

func (r *ring) open(conn *abi.Conn, at mapInfo) error {
	mapping, err := conn.Map(at.Offset, int(at.Size))
	if err != nil {
		return err
	}
	header := (*ringHeader)(unsafe.Pointer(&mapping[0]))
	*r = ring{
		mapping: mapping,
		header:  header,
		slots:   unsafe.Pointer(&mapping[unsafe.Sizeof(*header)]),
		shift:   header.Log2SlotSize,
		mask:    header.IndexMask,
	}
	r.resync()
	return nil
}

func (r *ring) close() {
	if r.mapping != nil {
		sys.Unmap(r.mapping)
		*r = ring{}
	}
}

func (r *ring) slot(index uint32) unsafe.Pointer {
	return unsafe.Add(r.slots, uintptr(index)<<r.shift)
}

func (r *ring) producer() uint32 { return atomic.LoadUint32(&r.header.Producer) & r.mask }
func (r *ring) consumer() uint32 { return atomic.LoadUint32(&r.header.Consumer) & r.mask }

func (r *ring) resync() {
	if r.mapping != nil {
		r.next, r.consumed = r.producer(), r.consumer()
	}
}

// fits reports whether n slots are free.
func (r *ring) fits(n int) bool {
	if int((r.consumed-r.next-1)&r.mask) < n {
		r.consumed = r.consumer()
	}
	return int((r.consumed-r.next-1)&r.mask) >= n
}

// stage returns the next free slot.
func (r *ring) stage() unsafe.Pointer {
	slot := r.slot(r.next)
	r.next = (r.next + 1) & r.mask
	return slot
}

func (r *ring) publish() { atomic.StoreUint32(&r.header.Producer, r.next) }

// putSGEs writes sges behind dma, which is zero, and their length into it.
func putSGEs(dma *dmaInfo, sges []abi.SGE) {
	dma.NumSGE = uint32(len(sges))
	list := unsafe.Add(unsafe.Pointer(dma), unsafe.Sizeof(*dma))
	for i := range sges {
		*(*abi.SGE)(unsafe.Add(list, uintptr(i)*unsafe.Sizeof(sges[i]))) = sges[i]
		dma.Length += sges[i].Length
	}
	dma.Residue = dma.Length
}
