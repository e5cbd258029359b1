package cm

import (
	"context"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
)

// DialWith is the adapter's Dial with a request of the caller's making.
func DialWith(ctx context.Context, on manager.Adapter, cfg *rc.Config, request Requester) (*rc.Endpoint, error) {
	a := on.(*adapter)
	return run(ctx, a, func(ctx context.Context) (*rc.Endpoint, error) {
		return a.dialRC(ctx, preparing(a, (*adapter).prepare, cfg), request, nil)
	})
}
