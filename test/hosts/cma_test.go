package hosts_test

import (
	"io/fs"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

const cmNode = nodes + "/rdma_cm"

func withCMNode(b *box) { b.copyNode(cmNode, cmNode) }

func TestRDMACMInAContainer(t *testing.T) {
	runSituations(t, []situation{
		{"without its node", []fitting{asNobody}, func(t *testing.T, _ []rxe.Link) {
			_, err := cma.Open("", nil)
			expect(t, err, fs.ErrNotExist, "`--device "+cmNode+"`", "`modprobe rdma_ucm`")
		}},
		{"with its node", []fitting{asNobody, withCMNode}, func(t *testing.T, links []rxe.Link) {
			host, ctx := cmtest.CMA.NewHostOn(t, links[0], links[0].Addr, cmtest.Options{}), cmtest.Context(t)
			buf := make([]byte, len(payload))
			dialed, accepted := host.Pair(t, nil, nil)
			require.NoError(t, dialed.Send(ctx, payload))
			n, err := accepted.Recv(ctx, buf)
			require.NoError(t, compare(buf[:n], err))

			near, err := host.NewUD(nil)
			require.NoError(t, err)
			far, err := host.NewUD(nil)
			require.NoError(t, err)
			peer, _ := host.Introduce(t, near, far)
			require.NoError(t, near.SendTo(ctx, payload, peer.Addr))
			clear(buf)
			n, _, err = far.RecvFrom(ctx, buf)
			require.NoError(t, compare(buf[:n], err))
		}},
		{"in another namespace", []fitting{asNobody, withCMNode, inNetns, withOwnInterface}, func(t *testing.T, links []rxe.Link) {
			a, err := cma.Open("", nil)
			require.NoError(t, err)
			defer a.Close()
			words := []string{links[0].Addr.String(), "this network namespace lacks that address", "`--network host`"}
			_, err = a.Listen(cmtest.AnyPort(links[0].Addr))
			expect(t, err, unix.EADDRNOTAVAIL, words...)
			_, err = a.Dial(cmtest.Context(t), "localhost:1", nil, nil)
			expect(t, err, unix.EADDRNOTAVAIL, words...)
			_, err = a.Dial(cmtest.Context(t), containerAddr.String()+":1", nil, nil)
			expect(t, err, unix.ENODEV, "an interface that has no RDMA device")
		}},
	})
}
