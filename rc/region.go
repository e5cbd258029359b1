package rc

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// Region is memory that this side's operations can use without a copy. It is
// closed to the peer; a [Grant] opens memory. It is safe for concurrent use.
type Region struct {
	registration
	pd       *uverbs.PD
	writable bool
	// parts is all that a Region from Join has.
	parts *[]Buffer
}

// Register makes a Region of buf, a slice or a mapping of the caller's own, for
// every endpoint on pd. buf stays pinned until the Region is closed. A
// read-only mapping gives a Region that can only be sent or written from.
func Register(pd *uverbs.PD, buf []byte) (*Region, error) {
	// AccessMWBind opens nothing until ShareRegion binds a window.
	mr, err := register(pd, buf, uverbs.AccessLocalWrite|uverbs.AccessMWBind)
	writable := err == nil
	if errors.Is(err, sys.EFAULT) && !errors.Is(err, sys.ErrFileBacked) {
		mr, err = register(pd, buf, 0)
	}
	if err != nil {
		return nil, opError("register", err)
	}
	return &Region{registration: newRegistration(mr), pd: pd, writable: writable}, nil
}

// RegisterDMABuf makes a Region of length bytes of a dma-buf, from offset on. That
// is how a device reaches a GPU's memory. The CPU never touches it, and
// [Buffer.Bytes] is nil. The caller may close fd afterwards. A device that takes no
// dma-buf gives [errors.ErrUnsupported].
func RegisterDMABuf(pd *uverbs.PD, fd int, offset uint64, length int) (*Region, error) {
	mr, err := registerDMABuf(pd, fd, offset, length, uverbs.AccessLocalWrite)
	if err != nil {
		return nil, opError("register", err)
	}
	return &Region{registration: newRegistration(mr), pd: pd, writable: true}, nil
}

// Register is [Register] on the endpoint's PD, for a Region that is closed with
// the endpoint at the latest.
func (e *Endpoint) Register(buf []byte) (r *Region, err error) {
	err = e.own(func() (*registration, error) {
		if r, err = Register(e.pd, buf); err != nil {
			return nil, err
		}
		return &r.registration, nil
	})
	return r, err
}

// Buffer returns the whole region.
func (r *Region) Buffer() Buffer { return Buffer{r, 0, r.mr.Len()} }

// Slice returns length bytes of the region from offset on, or [ErrRange].
func (r *Region) Slice(offset, length int) (Buffer, error) { return r.Buffer().Slice(offset, length) }

// Close revokes its Grants and unpins the memory, which the device then no longer
// touches. An operation that is still using it fails, and ends its connection.
func (r *Region) Close() error { return opError("close a region", r.close()) }

// Buffer is a stretch of a [Region], or several from [Join]. It is a small value, to
// be copied freely. The zero Buffer is empty and serves for operations without data.
type Buffer struct {
	region         *Region
	offset, length int
}

// Bytes returns the buffer's memory, or nil if it is in a dma-buf or from [Join].
func (b Buffer) Bytes() []byte {
	if b.region == nil || b.isJoined() || b.region.mr.Bytes() == nil {
		return nil
	}
	return b.region.mr.Bytes()[b.offset : b.offset+b.length : b.offset+b.length]
}

// Len returns the buffer's length.
func (b Buffer) Len() int { return b.length }

// Slice returns length bytes of the buffer from offset on, or [ErrRange].
func (b Buffer) Slice(offset, length int) (Buffer, error) {
	if err := checkSlice(offset, length, b.length); err != nil {
		return Buffer{}, opError("slice", err)
	}
	return Buffer{b.region, b.offset + offset, length}, nil
}

// sge is not for a result of Join.
func (b Buffer) sge() provider.SGE {
	if b.region == nil {
		return provider.SGE{}
	}
	return provider.SGE{Addr: b.region.mr.Addr() + uint64(b.offset), Length: uint32(b.length), LKey: b.region.mr.LKey()}
}

// checkBuffer refuses a buffer on which the device would fail the connection. It needs no lock.
func (e *Endpoint) checkBuffer(b Buffer, forWriting bool) error {
	switch r := b.region; {
	case r == nil:
	case b.length > largestMessage:
		return fmt.Errorf("%w: one operation moves at most %d bytes, not %d", ErrTooLarge, largestMessage, b.length)
	case b.isJoined():
		return e.checkJoined(b, forWriting)
	case r.closed.Load():
		return fmt.Errorf("the buffer's Region: %w", net.ErrClosed)
	case r.pd != e.pd:
		return fmt.Errorf("the buffer's Region is of another PD than the endpoint: %w", os.ErrInvalid)
	case forWriting && !r.writable:
		return fmt.Errorf("the buffer's Region is read-only: %w", os.ErrPermission)
	}
	return nil
}
