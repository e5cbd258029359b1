package interop_test

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ud"
)

// One mckey sends to a group that Go has joined. Go sends to the group of another until that has had enough.
func TestMckeySharesGroupsWithGo(t *testing.T) {
	device.OnlyFull(t, "mckey sleeps for 3 s")
	const fromMckey, toMckey = "239.71.0.3", "239.71.0.4"
	r := newRdmacmRig(t, "mckey", "0", false)
	join := func(group string) (*ud.Endpoint, ud.Addr) {
		u, err := r.NewUD(nil)
		require.NoError(t, err)
		m, err := r.JoinMulticast(r.ctx, u, netip.MustParseAddr(group))
		require.NoError(t, err)
		return u, m.Addr()
	}
	receiver, _ := join(fromMckey)
	sender, group := join(toMckey)
	sent := r.start("-s", "-m", fromMckey, "-b", r.host, "-C", "10", "-S", "500")
	received := r.start("-m", toMckey, "-b", r.host, "-C", "10", "-S", "500")
	r.recvUdaddy(receiver)
	sent("data transfers complete")

	stop := make(chan struct{})
	wait := cmtest.Go(func() (_ struct{}, err error) {
		for tick := time.Tick(20 * time.Millisecond); err == nil; {
			select {
			case <-tick:
				err = sender.SendTo(t.Context(), make([]byte, 500), group)
			case <-stop:
				return struct{}{}, nil
			}
		}
		return struct{}{}, err
	})
	received("data transfers complete")
	close(stop)
	_, err := wait()
	require.NoError(t, err)
}
