package interop_test

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// mckey cannot be the sender: it destroys its QP without waiting for its sends, which
// Linux 6.12 has only queued by then.
func TestMckeyReceivesFromAGroupThatGoHasJoined(t *testing.T) {
	device.OnlyFull(t, "mckey sleeps for 3 s")
	const group = "239.71.0.4"
	r := newRdmacmRig(t, "mckey", "0", false)
	u, err := r.NewUD(nil)
	require.NoError(t, err)
	m, err := r.JoinMulticast(r.ctx, u, netip.MustParseAddr(group))
	require.NoError(t, err)
	finish := r.start("-m", group, "-b", r.host, "-C", "10", "-S", "500")

	// Nothing tells when mckey has joined, so Go sends until it has had enough.
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	wait := cmtest.Go(func() (_ struct{}, err error) {
		for ; err == nil; time.Sleep(20 * time.Millisecond) {
			err = u.SendTo(ctx, make([]byte, 500), m.Addr())
		}
		return struct{}{}, err
	})
	finish("data transfers complete", "return status 0")
	stop()
	_, err = wait()
	require.ErrorIs(t, err, context.Canceled)
}
