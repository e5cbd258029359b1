package connectx

import "golang.org/x/sys/unix"

const (
	kindPD      Kind = "pd"
	kindMR      Kind = "mr"
	kindMW      Kind = "mw"
	kindCQ      Kind = "cq"
	kindQP      Kind = "qp"
	kindSRQ     Kind = "srq"
	kindAH      Kind = "ah"
	kindUAR     Kind = "uar"
	kindChannel Kind = "channel"
	kindAsync   Kind = "async"
)

// An object is what the kernel keeps for a handle.
type object struct {
	ctx     *context
	kind    Kind
	handle  uint32
	value   any       // the *qp, *cq and so on
	parents []*object // what it keeps from being destroyed
	users   int
	free    func() // may be nil

	userHandle  uint64
	async       eventSource
	completions eventSource
}

// add gives o the lowest free handle.
func (c *call) add(o *object, kind Kind, value any, parents ...*object) uint32 {
	x := c.ctx
	for x.lowestFree < len(x.objects) && x.objects[x.lowestFree] != nil {
		x.lowestFree++
	}
	if x.lowestFree == len(x.objects) {
		x.objects = append(x.objects, nil)
	}
	o.ctx, o.kind, o.handle, o.value, o.parents = x, kind, uint32(x.lowestFree), value, parents
	x.objects[o.handle] = o
	x.proc.objects++
	for _, parent := range parents {
		parent.users++
	}
	o.async.file = c.asyncFile
	if o.async.file == nil && len(x.asyncFiles) > 0 {
		o.async.file = x.asyncFiles[0]
	}
	return o.handle
}

func (o *object) remove() {
	if o.free != nil {
		o.free()
	}
	for _, parent := range o.parents {
		parent.users--
	}
	o.async.withdraw()
	o.completions.withdraw()
	x := o.ctx
	x.objects[o.handle] = nil
	x.lowestFree = min(x.lowestFree, int(o.handle))
	x.proc.objects--
}

// find follows rdma_lookup_get_uobject.
func (c *call) find(kind Kind, handle uint32) (*object, error) {
	if handle >= uint32(len(c.ctx.objects)) || c.ctx.objects[handle] == nil {
		return nil, unix.ENOENT
	}
	if o := c.ctx.objects[handle]; o.kind == kind {
		return o, nil
	}
	return nil, unix.EINVAL
}

func lookup[T any](c *call, kind Kind, handle uint32) (*T, error) {
	o, err := c.find(kind, handle)
	if err != nil {
		return nil, err
	}
	return o.value.(*T), nil
}

func (c *call) destroy(kind Kind, handle uint32) (*object, error) {
	o, err := c.find(kind, handle)
	if err != nil {
		return nil, err
	}
	if o.users > 0 {
		return nil, unix.EBUSY
	}
	o.remove()
	return o, nil
}

type (
	nothing       struct{}
	responseOnly  struct{ _ uint64 }
	handleOnly    struct{ Handle uint32 }
	handleRequest struct {
		_         uint64
		Handle, _ uint32
	}
	eventsResponse struct{ AsyncEvents uint32 }
)

func destroyer(kind Kind) func(*call, *handleOnly, *nothing) error {
	return func(c *call, req *handleOnly, _ *nothing) error {
		_, err := c.destroy(kind, req.Handle)
		return err
	}
}

// queueDestroyer also tells how many of the queue's events the program has read.
func queueDestroyer(kind Kind) func(*call, *handleRequest, *eventsResponse) error {
	return func(c *call, req *handleRequest, resp *eventsResponse) error {
		o, err := c.destroy(kind, req.Handle)
		if err == nil {
			resp.AsyncEvents = o.async.count
		}
		return err
	}
}
