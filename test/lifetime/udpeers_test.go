package lifetime

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
)

// meet runs a UD handshake in which both sides send greeting.
func meet(ctx context.Context, from, to *cmtest.Host, dialer, accepter *ud.Endpoint, greeting []byte) (byDialer, byAccepter *ud.Peer, err error) {
	accepted := cmtest.Go(func() (*ud.Peer, error) {
		req, err := to.Listener.Next(ctx)
		if err != nil {
			return nil, err
		}
		return req.AcceptUD(ctx, accepter, greeting)
	})
	if byDialer, err = from.DialUD(ctx, dialer, to.Address, greeting); err != nil {
		return nil, nil, err
	}
	byAccepter, err = accepted()
	return byDialer, byAccepter, err
}

func TestClosingAUDEndpointReapsEachOfItsRecordsOnce(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		const others = 4
		peers := cmtest.Rounds(12, 60, 1000)
		var book cmtest.Logbook
		link := device.RequireIsolated(t)
		ctx, far := t.Context(), newHost(t, m)
		h := m.NewHostOn(t, link, link.Addr, cmtest.Options{HandshakeTimeout: cmtest.Patience, Logger: book.Logger()})
		u, bystander := cmtest.NewSide(t, h).Datagrams, cmtest.NewSide(t, h).Datagrams
		fds, cached := descriptors(t), h.CacheAH(t)

		greeting := func(i int) []byte { return fmt.Appendf(nil, "peer %d.", i) }
		found, remotes := make([]*ud.Peer, others+peers), make([]*ud.Endpoint, others+peers)
		for i := range found {
			ours := u
			if i < others {
				ours = bystander
			}
			var err error
			remotes[i], err = far.NewUD(&ud.Config{RecvDepth: 1, SendDepth: 1})
			require.NoError(t, err)
			if i%2 == 0 {
				found[i], _, err = meet(ctx, h, far, ours, remotes[i], greeting(i))
			} else {
				_, found[i], err = meet(ctx, far, h, remotes[i], ours, greeting(i))
			}
			require.NoError(t, err)
		}
		assert.Equal(t, fds, descriptors(t), "descriptors after the handshakes")
		before, charged := census(t, h)
		assert.Equal(t, others+peers, before.Handshakes.Records[cr.StateConnected], "records")
		assert.Equal(t, cached+others+peers, before.Objects.AHs, "AHs")
		assert.Equal(t, peers, u.Stats().Peers, "peers")
		logged := len(book.Find("record reaped"))

		require.NoError(t, u.Close())
		after, left := census(t, h)
		assert.Equal(t, peers+3, charged-left, "objects that the kernel freed") // with the QP, CQ and MR
		assert.Equal(t, peers, int(after.Handshakes.Reaped-before.Handshakes.Reaped), "records reaped")
		lines, distinct := book.Find("record reaped")[logged:], map[uint64]bool{}
		for _, line := range lines {
			distinct[line.Record] = true
		}
		assert.Equal(t, [2]int{peers, peers}, [2]int{len(lines), len(distinct)}, "reapings logged, and their records")
		for i, peer := range found {
			require.True(t, bytes.HasPrefix(peer.PrivateData, greeting(i)), "peer %d is %v, with private data %q", i, peer.Addr, peer.PrivateData)
			require.Equal(t, remotes[i].LocalAddr().QPN(), peer.Addr.QPN())
		}

		// A send would make a lost record again, so the counts come first.
		assert.Equal(t, fmt.Sprint(map[cr.State]int{cr.StateConnected: others}), fmt.Sprint(after.Handshakes.Records), "records left")
		assert.Equal(t, cached+others, after.Objects.AHs, "AHs left")
		for i := range others {
			require.NoError(t, bystander.SendTo(ctx, nil, found[i].Addr))
			require.NoError(t, second(remotes[i].RecvMessage(cmtest.Context(t), nil)))
		}
		assert.Equal(t, cached+others, stats(t, h).Objects.AHs, "AHs after the other endpoint's sends")
		t.Logf("%d records reaped once each", peers)
	})
}

func TestClosingAUDEndpointRacesItsHandshakes(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		far, h := newEchoHost(t, m), newHost(t, m)
		farSide := cmtest.NewSide(t, far)
		idle := stats(t, h).Objects
		rounds := cmtest.Scale(6, 100)
		for round := 0; round < rounds && !t.Failed(); round++ {
			ctx, cancel := context.WithTimeout(t.Context(), cmtest.Patience)
			side := cmtest.NewSide(t, h)
			l, err := h.Listen(cmtest.AnyPort(h.Link.Addr))
			require.NoError(t, err)
			var active, passive sync.WaitGroup
			passive.Go(func() { side.Serve(l, nil) })
			for range 3 {
				active.Go(func() {
					assert.ErrorIs(t, untilError(func() error { return second(side.Call(ctx, cmtest.UD, far.Address, nil)) }), net.ErrClosed, "DialUD")
				})
				passive.Go(func() {
					_ = untilError(func() error { return second(farSide.Call(ctx, cmtest.UD, l.Addr().String(), nil)) })
				})
			}
			cmtest.Eventually(t, "handshakes are under way", func() bool { return side.Datagrams.Stats().Peers >= round%6*2 })
			require.NoError(t, side.Datagrams.Close())
			assert.Equal(t, fmt.Sprint(idle), fmt.Sprint(stats(t, h).Objects), "objects once Close has returned")
			active.Wait()
			cancel()
			require.NoError(t, l.Close())
			passive.Wait()
			cmtest.Eventually(t, "no record is left", func() bool { return len(h.Stats().Handshakes.Records) == 0 })
		}
		t.Logf("%d rounds", rounds)
	})
}

func untilError(f func() error) error {
	for {
		if err := f(); err != nil {
			return err
		}
		runtime.Gosched()
	}
}

func TestClosingAUDEndpointEndsItsDials(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), newHost(t, m)
		side := cmtest.NewSide(t, h)
		dial := func() (cmtest.Line, error) { return side.Call(ctx, cmtest.UD, h.Address, nil) }
		blocked := cmtest.Go(dial)
		require.NoError(t, second(h.Listener.Next(ctx))) // and it gets no answer
		require.NoError(t, side.Datagrams.Close())
		assert.ErrorIs(t, second(blocked()), net.ErrClosed, "a blocked DialUD")
		assert.ErrorIs(t, second(dial()), net.ErrClosed, "a later DialUD")
	})
}

func TestPeersWithoutEndPassThroughOneUDEndpoint(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		const senders, awaitingReaping = 4, 64
		peers, maxPeers := cmtest.Scale(600, 40_000), cmtest.Scale(16, 4096)
		// A dummy interface takes any address of its subnet for a neighbour.
		subnet, link := netip.MustParsePrefix("10.200.0.1/16"), device.Require(t)
		if !device.OnModel() {
			link = rxe.NewLink(t, &rxe.LinkConfig{Addrs: []netip.Prefix{subnet}}).Link
		}
		h := m.NewHostOn(t, link, link.Addr, patient)
		u, err := h.NewUD(&ud.Config{MaxPeers: maxPeers})
		require.NoError(t, err)
		address := func(i int) ud.Addr {
			if device.OnModel() {
				// Only its ports are neighbours there, so the peers differ in their QPNs.
				return ud.NewAddr(link.Addr.As16(), uint32(1<<24-2-i), cr.UDQKey)
			}
			ip := subnet.Addr().As16()
			ip[14], ip[15] = byte((i+2)>>8), byte(i+2)
			return ud.NewAddr(ip, 1<<24-2, cr.UDQKey)
		}

		// The kernel holds the endpoint to its bound: one AH more fails a send.
		bound := maxPeers + awaitingReaping + 2*senders
		cmtest.LimitObjects(t, link.Name, bound)
		var most atomic.Int64
		sendTo := func(first, n int) {
			inParallel(t, senders, n, func(i int) error {
				err := u.SendTo(t.Context(), nil, address(first+i))
				for ahs, seen := int64(h.Stats().Objects.AHs), most.Load(); ahs > seen && !most.CompareAndSwap(seen, ahs); {
					seen = most.Load()
				}
				return err
			})
		}
		sendTo(0, peers/4)
		warm := heapInUse()
		sendTo(peers/4, peers-peers/4)
		grown := heapInUse() - warm

		s := u.Stats()
		assert.Equal(t, maxPeers, s.Peers, "peers")
		assert.Equal(t, peers-maxPeers, int(s.Evicted), "evictions")
		// A peer takes about 1 KiB, and the tables may still be finding their size.
		allowed := 128<<10 + 256*maxPeers
		assert.LessOrEqual(t, grown, allowed, "the heap grew by %d bytes over the last %d peers; want %d at most", grown, peers-peers/4, allowed)
		require.NoError(t, u.SendTo(t.Context(), nil, address(0))) // long since evicted
		t.Logf("%d peers, %d evictions, %d AHs at most, heap grew by %d bytes", peers, s.Evicted, most.Load(), grown)
	})
}

func heapInUse() int {
	var memory runtime.MemStats
	runtime.GC()
	runtime.GC() // for what pools held
	runtime.ReadMemStats(&memory)
	return int(memory.HeapAlloc)
}

func TestNoSendFailsForAPeerThatIsRetiredUnderIt(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		const senders, each = 4, 100
		ctx, h := cmtest.Context(t), newHost(t, m)
		u, err := h.NewUD(&ud.Config{MaxPeers: 1})
		require.NoError(t, err)
		var sinks [senders]*ud.Endpoint
		for i := range sinks {
			sinks[i], err = h.NewUD(nil)
			require.NoError(t, err)
		}
		inParallel(t, senders, senders*each, func(i int) error {
			u.Forget(sinks[(i+1)%senders].LocalAddr())
			if err := u.SendTo(ctx, []byte{byte(i)}, sinks[i%senders].LocalAddr()); err != nil {
				return err
			}
			// A send that was flushed and repeated could arrive twice.
			var got [1]byte
			if _, _, err := sinks[i%senders].RecvFrom(ctx, got[:]); err != nil || got[0] == byte(i) {
				return err
			}
			return fmt.Errorf("datagram %d arrived in place of %d", got[0], byte(i))
		})
	})
}
