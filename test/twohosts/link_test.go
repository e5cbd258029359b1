package twohosts

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

// cma cannot dial afterwards. rdma_cm's handshakes go through the kernel's
// QP 1, which on soft-RoCE does not recover from a lost link: Linux 6.12 leaves
// it in the error state, and 6.1 without receives once it has failed to send.
func TestLinkGoesDownAndComesBack(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		peer := rxe.RequirePeer(t)
		// Later tests get a new device there, with a sound QP 1.
		t.Cleanup(func() {
			assert.Zero(t, peer.Shell("rdma link delete "+peer.Remote.Name).Wait())
		})
		s, host, ctx := startServer(peer, m), openWire(t, peer, m), cmtest.Context(t)
		u, to := s.dialUD(t, host)
		checkAll := func() {
			t.Helper()
			checkDatagramEcho(t, u, to, 100)
			if m.Name == cmtest.CMA.Name {
				return
			}
			checkEcho(t, s.dial(t, host, echo, nil))
			checkStreamEcho(t, s.dialStream(t, host, echo, nil))
			fresh, to := s.dialUD(t, host)
			checkDatagramEcho(t, fresh, to, 100)
		}
		checkDatagramEcho(t, u, to, 100)

		// A PacketConn waits on, as a UDP socket does.
		patient, _ := s.dialUD(t, host)
		packets := patient.PacketConn()
		require.NoError(t, packets.SetDeadline(time.Now().Add(cmtest.Patience)))
		calls := blockedCalls{}
		calls.start(t, "ReadFrom", func() error {
			_, _, err := packets.ReadFrom(make([]byte, 100))
			return err
		})
		calls.startReaders(t, s, host)
		calls.startWriters(t, s, host)
		calls.start(t, "RecvFrom", func() error { return errorOf(u.RecvMessage(ctx, nil)) })
		packetRead := calls["ReadFrom"]
		delete(calls, "ReadFrom")

		peer.LocalDown()
		calls.checkFail(t, uverbs.ErrPortDown)
		checkCause(t, "SendTo", u.SendTo(ctx, nil, to), uverbs.ErrPortDown)
		_, err := host.Dial(ctx, s.address, []byte{byte(echo)}, nil)
		assert.Error(t, err)
		assert.NoError(t, ctx.Err())

		peer.Restore()
		checkAll()
		require.NoError(t, errorOf(packets.WriteTo([]byte("back"), to)))
		require.NoError(t, <-packetRead)

		// The server's listeners and UD endpoint outlive its own link too.
		peer.RemoteDown()
		peer.Restore()
		checkAll()
	})
}
