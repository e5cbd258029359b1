package uverbs_test

import (
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

var group6, group4 = netip.MustParseAddr("ff0e::71:1"), netip.MustParseAddr("239.71.0.1")

func TestMulticastReachesTheAttachedQPsOfAMemberHost(t *testing.T) {
	link := rxe.RequireGuest(t)
	onRoutes(t, func(r *rig) {
		for group, from := range map[netip.Addr]netip.Addr{group6: link.Addr6, group4: link.Addr} {
			leaves, sender := r.ud() // the sender hears itself
			ah := keep(r, must(r.pd.NewAH(pathTo(r.dev, from, group))))
			send := func(text string) {
				require.NoError(r, sender.PostSend(uverbs.SendRequest{Inline: []byte(text), AH: ah, QPN: uverbs.MulticastQPN, QKey: qkey}))
			}
			buffers := map[end]*uverbs.MR{}
			hear := func(e end, text string) {
				r.Helper()
				assert.Equal(r, []byte(text), buffers[e].Bytes()[uverbs.GRHSize:e.expect(uverbs.CompletedRecv).Length])
				e.receive(0, whole(buffers[e]))
			}
			for _, e := range []end{leaves, sender} {
				require.NoError(r, e.AttachMulticast(group.As16(), 0))
				buffers[e] = r.sink(64)
				e.receive(0, whole(buffers[e]))
			}

			sender.post(uverbs.SendRequest{Inline: []byte("too early"), AH: ah, QPN: uverbs.MulticastQPN, QKey: qkey})
			sender.expect(uverbs.CompletedSend)
			keep(r, must(net.ListenMulticastUDP("udp", must(net.InterfaceByName(link.Netdev)), &net.UDPAddr{IP: group.AsSlice()})))
			send("both")
			hear(leaves, "both")
			hear(sender, "both")
			require.NoError(r, leaves.DetachMulticast(group.As16(), 0))
			send("one")
			hear(sender, "one")
			leaves.expectNothing()
		}
	})
}

func TestInvalidMulticastIsRefused(t *testing.T) {
	onRoutes(t, func(r *rig) {
		ud, _ := r.ud()
		rc, _ := r.rc()
		wantError(r, rc.AttachMulticast(group6.As16(), 0), unix.EINVAL, "not UD")
		wantError(r, ud.AttachMulticast(r.self.GID, 0), unix.EINVAL, "ff00::/8")
		wantError(r, ud.DetachMulticast(group6.As16(), 0), unix.EINVAL, "not attached")
	})
}
