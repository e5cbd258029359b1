package lifetime

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
)

func TestASecondDialOfAPreparedEndpointLeavesTheFirstAlone(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		h, ctx := newHost(t, m), cmtest.Context(t)
		p, err := rc.Prepare(h.PD(), h.Port(), nil)
		require.NoError(t, err)
		dialAgain := func() {
			_, err := h.DialPrepared(ctx, p, h.Address, nil)
			cmtest.WantError(t, err, net.ErrClosed, "earlier call")
		}
		dialed := cmtest.Go(func() (*rc.Endpoint, error) { return h.DialPrepared(ctx, p, h.Address, nil) })
		req, err := h.Listener.Next(ctx)
		require.NoError(t, err)
		dialAgain()
		accepted, err := req.Accept(ctx, nil, nil)
		require.NoError(t, err)
		dialer, err := dialed()
		require.NoError(t, err)
		dialAgain()
		require.NoError(t, dialer.Send(ctx, nil))
		_, err = accepted.Recv(ctx, nil)
		require.NoError(t, err)
	})
}
