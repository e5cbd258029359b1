package rc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/uverbs"
)

// largestWindow is what mlx5 can bind.
const largestWindow = 1 << 31

var errRegionClosed = fmt.Errorf("the Region: %w", net.ErrClosed)

// ShareRegion is [Endpoint.Share] for all of a Region, whose memory is not pinned
// a second time. The Grant has a key of its own, and is revoked when the endpoint
// or the Region closes at the latest.
//
// It binds a memory window by an operation on this endpoint, and waits for that as
// [Endpoint.Write] does. The Region must be writable, no dma-buf, and of 2 GiB at
// most. For other memory, share it first and use [Grant.Buffer].
func (e *Endpoint) ShareRegion(ctx context.Context, r *Region, access Access) (*Grant, error) {
	if err := cmp.Or(e.refuse(e.checkWindow(r, access)), ctx.Err()); err != nil {
		return nil, opError("share", err)
	}
	g := &Grant{registration: registration{closed: new(atomic.Bool)}, access: access, memory: r}
	err := e.own(func() (*registration, error) {
		return &g.registration, opError("share", g.openWindow(e.pd, &r.registration))
	})
	if err != nil {
		return nil, err
	}
	g.key = g.window.RKey() // which no peer has been told yet
	if !e.caps.Quirks.Has(provider.RepeatsBind) {
		g.key = uverbs.NextKey(g.key)
	}
	err = e.bind(ctx, g, &provider.Bind{
		MW: &provider.MW{Type: uint8(uverbs.MWType1)}, MR: &provider.MR{Addr: r.mr.Addr(), LKey: r.mr.LKey()},
		Length: r.mr.Len(), Access: uint32(access.verbs() &^ uverbs.AccessLocalWrite), Key: g.window.RKey(), NewKey: g.key,
	})
	if r.closed.Load() {
		err = errRegionClosed
	}
	if err != nil {
		return nil, opError("share", errors.Join(err, g.close()))
	}
	return g, nil
}

func (e *Endpoint) checkWindow(r *Region, access Access) error {
	switch {
	case r == nil:
		return fmt.Errorf("no Region: %w", os.ErrInvalid)
	case !e.caps.Ops.Has(provider.OpBindMW):
		return fmt.Errorf("%s has no memory windows: %w", e.pd.Device().Name(), errors.ErrUnsupported)
	case r.mr.Bytes() == nil:
		return fmt.Errorf("the Region is a dma-buf; use ShareDMABuf: %w", os.ErrInvalid)
	case int64(r.mr.Len()) > largestWindow:
		return fmt.Errorf("%w: a window has %d bytes at most, and the Region %d; use Share and Grant.Buffer",
			ErrRange, int64(largestWindow), r.mr.Len())
	}
	return cmp.Or(access.check(), e.checkBuffer(Buffer{region: r}, true))
}

// windows holds the open windows on an MR, which cannot be closed before they are.
type windows struct {
	mu   sync.Mutex
	open map[*registration]bool
}

// openWindow makes w an unbound window that is closed with region.
func (w *registration) openWindow(pd *uverbs.PD, region *registration) (err error) {
	set := region.windows
	set.mu.Lock()
	defer set.mu.Unlock()
	if region.closed.Load() {
		return errRegionClosed
	}
	if w.window, err = pd.NewMW(uverbs.MWType1); err != nil {
		return err
	}
	if set.open == nil {
		set.open = map[*registration]bool{}
	}
	w.windows, set.open[w] = set, true
	return nil
}

func (w *registration) closeWindow() error {
	if e := w.owner.Load(); e != nil {
		e.awaitBind(w)
	}
	err := w.window.Close()
	if err == nil {
		w.windows.mu.Lock()
		defer w.windows.mu.Unlock()
		delete(w.windows.open, w)
	}
	return err
}

func (set *windows) closeAll() (err error) {
	set.mu.Lock()
	open := slices.Collect(maps.Keys(set.open))
	set.mu.Unlock()
	for _, w := range open {
		err = errors.Join(err, w.close())
	}
	return err
}

// bind takes the lock.
func (e *Endpoint) bind(ctx context.Context, g *Grant, b *provider.Bind) error {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if err := e.awaitRoom(ctx, 1, 0); err != nil {
		return err
	}
	if g.memory.closed.Load() {
		return errRegionClosed
	}
	r := [1]provider.Send{{Op: provider.OpBindMW, Bind: b}}
	*e.q.Sends.Enter(&r[0], provider.SGE{}) = sendNote{op: provider.OpBindMW, length: uint32(b.Length)}
	g.bindID = r[0].ID
	return e.postAndAwait(ctx, r[:])
}

// awaitBind returns when the device has no bind of w left, whose keys could come to
// mean other memory once w is closed. If that takes longer than Config.Linger, it
// ends the connection. It takes the lock.
func (e *Endpoint) awaitBind(w *registration) {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	returned := func() bool { return e.sendsReturned >= w.bindID }
	if returned() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), e.cfg.Linger)
	defer cancel()
	if e.await(ctx, nil, returned) != nil {
		e.end(fmt.Errorf("%w: a Region was closed while ShareRegion was binding it", ErrAborted))
		_ = e.await(context.Background(), nil, returned) // it fails only with its context
	}
}
