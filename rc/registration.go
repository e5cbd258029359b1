package rc

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"

	"github.com/purerdma/purerdma/uverbs"
)

// registration is the MR or the window behind a Region or a Grant.
type registration struct {
	mr     *uverbs.MR
	window *uverbs.MW // in the place of mr
	bindID uint64     // of the request that binds window, under the owner's lock
	// windows are those on mr, or those among which window is.
	windows *windows
	// owner is nil if it was made on a bare PD.
	owner atomic.Pointer[Endpoint]
	// closed is allocated apart, so that a sendNote keeps no registered memory in the heap.
	closed *atomic.Bool
}

func newRegistration(mr *uverbs.MR) registration {
	return registration{mr: mr, windows: new(windows), closed: new(atomic.Bool)}
}

func (r *registration) close() (err error) {
	r.closed.Store(true)
	if r.window != nil {
		err = r.closeWindow()
	} else {
		err = errors.Join(r.windows.closeAll(), r.mr.Close())
	}
	// The owner forgets it only now, so that the owner's Close waits for this
	// one before it frees the PD.
	if e := r.owner.Load(); e != nil && err == nil {
		e.q.Lane.Lock()
		delete(e.owned, r)
		e.q.Lane.Unlock()
	}
	return err
}

// own has the endpoint's Close free the registration that build makes. It takes the lock.
func (e *Endpoint) own(build func() (*registration, error)) error {
	// Held so that Close cannot free the PD, or miss the result, meanwhile.
	e.registering.RLock()
	defer e.registering.RUnlock()
	e.q.Lane.Lock()
	closing := e.closing
	e.q.Lane.Unlock()
	if closing {
		return opError("register", net.ErrClosed)
	}
	r, err := build()
	if err != nil {
		return err
	}
	r.owner.Store(e)
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if e.owned == nil {
		e.owned = map[*registration]bool{}
	}
	e.owned[r] = true
	return nil
}

func register(pd *uverbs.PD, buf []byte, access uverbs.Access) (*uverbs.MR, error) {
	if pd == nil {
		return nil, fmt.Errorf("no PD: %w", os.ErrInvalid)
	}
	return pd.Register(buf, access)
}

// registerDMABuf gives the memory the address of its offset, which tells the peer
// nothing of this process.
func registerDMABuf(pd *uverbs.PD, fd int, offset uint64, length int, access uverbs.Access) (*uverbs.MR, error) {
	if pd == nil {
		return nil, fmt.Errorf("no PD: %w", os.ErrInvalid)
	}
	return pd.RegisterDMABuf(fd, offset, length, offset, access)
}

// checkSlice refuses a stretch that is not within size bytes.
func checkSlice(offset, length, size int) error {
	if offset < 0 || length < 0 || length > size-offset {
		return fmt.Errorf("%w: %d bytes at offset %d, of %d", ErrRange, length, offset, size)
	}
	return nil
}
