package ud

import (
	"context"

	"github.com/purerdma/purerdma/uverbs"
)

// WithHeader waits for a datagram, and lets edit at the area that the device put
// before it. The datagram stays for the next receive.
func (e *Endpoint) WithHeader(ctx context.Context, edit func(area *[uverbs.GRHSize]byte)) error {
	return e.await(ctx, nil, func() bool {
		arrived := e.rq.taken < e.rq.completed
		if arrived {
			edit((*[uverbs.GRHSize]byte)(e.rq.slot(e.rq.taken).buf))
		}
		return arrived
	})
}
