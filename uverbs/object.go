package uverbs

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
)

// resource is what each kind of object adds to the common life cycle.
type resource interface {
	// destroy frees the kernel's object. After an error it is still usable.
	destroy() error
	// release ends the use of the object's rings and frees them.
	release()
}

// object is the life cycle that all of a device's objects share.
//
// Lock order: Device.gate, object.control, the lanes, an SRQ's lock, registry.mu.
type object struct {
	dev    *Device
	self   resource
	kind   abi.Object
	id     uint64 // never reused, so a late event finds no other object
	handle abi.Handle

	// control is held by Close and by each command that names the handle,
	// because the kernel hands a freed handle to the next object at once.
	control sync.Mutex
	closed  atomic.Bool

	// Guarded by registry.mu.
	parents []*object
	users   int  // objects that have this one as a parent
	closing bool // refuses new users
}

// registry holds a device's open objects. It also keeps them, and so their
// pinned memory, reachable when the caller drops them.
type registry struct {
	mu      sync.Mutex
	lastID  uint64
	objects map[uint64]*object
	counts  [abi.ObjectMW + 1]int
	pinned  int64
}

// create makes o by calling build, while its parents and the device stay open. If a
// limit refuses it, the endpoints' caches give way, and build runs again.
func (d *Device) create(o *object, self resource, kind abi.Object, parents []*object, build func() error) error {
	cached := verbs.CachesFilled()
	err := d.createOnce(o, self, kind, parents, build)
	if cached && (errors.Is(err, sys.ENOMEM) || errors.Is(err, sys.EAGAIN)) {
		verbs.DropCaches()
		err = d.createOnce(o, self, kind, parents, build)
	}
	return err
}

func (d *Device) createOnce(o *object, self resource, kind abi.Object, parents []*object, build func() error) error {
	return d.command("create "+kind.String(), func() error {
		if d.provider == nil {
			_, unsupported := verbs.ProviderFor(d.driver)
			return unsupported
		}
		if err := d.shared().Err(); err != nil {
			return err
		}
		o.dev, o.self, o.kind = d, self, kind
		if err := d.registry.adopt(o, parents); err != nil {
			return err
		}
		err := build()
		if err != nil && kind != abi.ObjectMR {
			err = d.explainShortage(err, kind)
		}
		d.registry.mu.Lock()
		defer d.registry.mu.Unlock()
		if err != nil {
			o.leaveParents()
			return err
		}
		if d.registry.objects == nil {
			d.registry.objects = map[uint64]*object{}
		}
		d.registry.objects[o.id] = o
		d.registry.counts[kind]++
		return nil
	})
}

func (r *registry) adopt(o *object, parents []*object) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range parents {
		if p.dev != o.dev {
			return invalid("its %v belongs to another device", p.kind)
		}
		if p.closing {
			return fmt.Errorf("its %v: %w", p.kind, net.ErrClosed)
		}
	}
	for _, p := range parents {
		p.users++
	}
	r.lastID++
	o.id, o.parents = r.lastID, parents
	return nil
}

func (o *object) leaveParents() {
	for _, p := range o.parents {
		p.users--
	}
	o.parents = nil
}

func (r *registry) find(id uint64) resource {
	r.mu.Lock()
	defer r.mu.Unlock()
	if o := r.objects[id]; o != nil {
		return o.self
	}
	return nil
}

// closingOrder puts each kind before those that it depends on. A bound window
// holds both its QP and its MR.
var closingOrder = []abi.Object{
	abi.ObjectMW, abi.ObjectQP, abi.ObjectAH, abi.ObjectSRQ, abi.ObjectMR, abi.ObjectCQ, abi.ObjectPD,
}

func (r *registry) inClosingOrder() []*object {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := make([]*object, 0, len(r.objects))
	for _, o := range r.objects {
		all = append(all, o)
	}
	slices.SortFunc(all, func(a, b *object) int {
		return slices.Index(closingOrder, a.kind) - slices.Index(closingOrder, b.kind)
	})
	return all
}

// command runs f while the object cannot be closed.
func (o *object) command(action string, f func() error) error {
	o.control.Lock()
	defer o.control.Unlock()
	err := net.ErrClosed
	if !o.closed.Load() {
		err = f()
	}
	return o.failure(action, err)
}

// awaitCommand returns when the command or Close that is in progress has ended.
func (o *object) awaitCommand() { _ = o.command("", func() error { return nil }) }

func (o *object) failure(action string, err error) error {
	if err == nil {
		return nil
	}
	return failure(o.dev.name, action, err)
}

// Close is the Close of every kind.
func (o *object) Close() error {
	o.control.Lock()
	defer o.control.Unlock()
	if o.closed.Load() {
		return nil
	}
	r := &o.dev.registry
	r.mu.Lock()
	users := o.users
	o.closing = users == 0
	r.mu.Unlock()
	if users > 0 {
		return o.failure("close "+o.kind.String(), fmt.Errorf("close the objects that use it first: %w", sys.EBUSY))
	}
	if err := o.self.destroy(); err != nil {
		r.mu.Lock()
		o.closing = false
		r.mu.Unlock()
		return o.failure("close "+o.kind.String(), err)
	}
	o.retire()
	return nil
}

// abandon closes an object whose destruction is left to the context's.
func (o *object) abandon() {
	o.control.Lock()
	defer o.control.Unlock()
	if !o.closed.Load() {
		o.retire()
	}
}

func (o *object) retire() {
	o.closed.Store(true)
	o.self.release()
	r := &o.dev.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	o.leaveParents()
	delete(r.objects, o.id)
	r.counts[o.kind]--
}

// removalWait is how long a Close that got EIO waits for the device's removal.
const removalWait = time.Second

// destroyHandle also succeeds if the kernel has destroyed the object with the device.
// The kernel says EIO to every command from the start of a removal, while QPs and
// MRs still work. It ends the event files after it has destroyed those.
func (o *object) destroyHandle() error {
	err := o.dev.provider.Destroy(o.kind, o.handle)
	if err == sys.EIO {
		select {
		case <-o.dev.failed:
			return nil
		case <-time.After(removalWait):
		}
	}
	return err
}

// Stats counts a device's open objects.
type Stats struct {
	_                                  [0]func()
	PDs, MRs, MWs, CQs, QPs, SRQs, AHs int
	// PinnedBytes is what the MRs count against RLIMIT_MEMLOCK: every page
	// that each of them touches.
	PinnedBytes int64
	// EventsDropped counts events that waited too long for [Device.NextEvent].
	EventsDropped uint64
}

// Stats returns the current counts.
func (d *Device) Stats() Stats {
	r := &d.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	return Stats{
		PDs: r.counts[abi.ObjectPD], MRs: r.counts[abi.ObjectMR], MWs: r.counts[abi.ObjectMW],
		CQs: r.counts[abi.ObjectCQ], QPs: r.counts[abi.ObjectQP], SRQs: r.counts[abi.ObjectSRQ],
		AHs: r.counts[abi.ObjectAH], PinnedBytes: r.pinned, EventsDropped: d.events.dropped.Load(),
	}
}
