package lifetime

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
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
		peers := cmtest.Scale(60, 1000)
		var book cmtest.Logbook
		link := rxe.RequireGuest(t)
		ctx, far := t.Context(), newHost(t, m)
		h := m.NewHostOn(t, link, link.Addr, cmtest.Options{HandshakeTimeout: cmtest.Patience, Logger: book.Logger()})
		u, bystander := cmtest.NewSide(t, h).Datagrams, cmtest.NewSide(t, h).Datagrams
		fds := descriptors(t)

		greeting := func(i int) []byte { return fmt.Appendf(nil, "peer %d.", i) }
		found, remotes := make([]*ud.Peer, others+peers), make([]*ud.Endpoint, others+peers)
		for i := range found {
			ours := u
			if i < others {
				ours = bystander
			}
			var err error
			remotes[i], err = far.NewUD(&ud.Config{RecvDepth: 1, SendDepth: 1})
			check(t, err)
			if i%2 == 0 {
				found[i], _, err = meet(ctx, h, far, ours, remotes[i], greeting(i))
			} else {
				_, found[i], err = meet(ctx, far, h, remotes[i], ours, greeting(i))
			}
			check(t, err)
		}
		wantEqual(t, "descriptors after the handshakes", descriptors(t), fds)
		before := h.Stats()
		wantEqual(t, "records", before.Handshakes.Records[cr.StateConnected], others+peers)
		wantEqual(t, "AHs", before.Objects.AHs, others+peers)
		wantEqual(t, "peers", u.Stats().Peers, peers)
		_, charged := cmtest.Charged(t, link.Name)
		logged := len(book.Find("record reaped"))

		check(t, u.Close())
		after := h.Stats()
		_, left := cmtest.Charged(t, link.Name)
		wantEqual(t, "objects that the kernel freed", charged-left, peers+3) // with the QP, CQ and MR
		wantEqual(t, "records reaped", int(after.Handshakes.Reaped-before.Handshakes.Reaped), peers)
		lines, distinct := book.Find("record reaped")[logged:], map[uint64]bool{}
		for _, line := range lines {
			distinct[line.Record] = true
		}
		wantEqual(t, "reapings logged, and their records", [2]int{len(lines), len(distinct)}, [2]int{peers, peers})
		for i, peer := range found {
			if !bytes.HasPrefix(peer.PrivateData, greeting(i)) || peer.Addr.QPN() != remotes[i].LocalAddr().QPN() {
				t.Fatalf("peer %d is %v, with private data %q", i, peer.Addr, peer.PrivateData)
			}
		}

		// A send would make a lost record again, so the counts come first.
		wantEqual(t, "records left", fmt.Sprint(after.Handshakes.Records), fmt.Sprint(map[cr.State]int{cr.StateConnected: others}))
		wantEqual(t, "AHs left", after.Objects.AHs, others)
		for i := range others {
			check(t, bystander.SendTo(ctx, nil, found[i].Addr))
			check(t, second(remotes[i].RecvMessage(cmtest.Context(t), nil)))
		}
		wantEqual(t, "AHs after the other endpoint's sends", objects(h).AHs, others)
		t.Logf("%d records reaped once each", peers)
	})
}

func TestClosingAUDEndpointRacesItsHandshakes(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		far, h := newEchoHost(t, m), newHost(t, m)
		farSide := cmtest.NewSide(t, far)
		idle := objects(h)
		rounds := cmtest.Scale(6, 100)
		for round := 0; round < rounds && !t.Failed(); round++ {
			ctx, cancel := context.WithTimeout(t.Context(), cmtest.Patience)
			side := cmtest.NewSide(t, h)
			l, err := h.Listen(cmtest.AnyPort(h.Link.Addr))
			check(t, err)
			var active, passive sync.WaitGroup
			passive.Go(func() { side.Serve(l, nil) })
			for range 3 {
				active.Go(func() {
					wantClosed(t, "DialUD", untilError(func() error { return second(side.Call(ctx, cmtest.UD, far.Address, nil)) }))
				})
				passive.Go(func() {
					_ = untilError(func() error { return second(farSide.Call(ctx, cmtest.UD, l.Addr().String(), nil)) })
				})
			}
			cmtest.Eventually(t, "handshakes are under way", func() bool { return side.Datagrams.Stats().Peers >= round%6*2 })
			check(t, side.Datagrams.Close())
			wantEqual(t, "objects once Close has returned", fmt.Sprint(objects(h)), fmt.Sprint(idle))
			active.Wait()
			cancel()
			check(t, l.Close())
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
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), newHost(t, m)
		side := cmtest.NewSide(t, h)
		dial := func() (cmtest.Line, error) { return side.Call(ctx, cmtest.UD, h.Address, nil) }
		blocked := cmtest.Go(dial)
		check(t, second(h.Listener.Next(ctx))) // and it gets no answer
		check(t, side.Datagrams.Close())
		wantClosed(t, "a blocked DialUD", second(blocked()))
		wantClosed(t, "a later DialUD", second(dial()))
	})
}

func TestPeersWithoutEndPassThroughOneUDEndpoint(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		const senders, awaitingReaping = 4, 64
		peers, maxPeers := cmtest.Scale(600, 40_000), cmtest.Scale(16, 4096)
		// A dummy interface takes any address of its subnet for a neighbour.
		subnet := netip.MustParsePrefix("10.200.0.1/16")
		link := rxe.NewLink(t, &rxe.LinkConfig{Addrs: []netip.Prefix{subnet}})
		h := m.NewHostOn(t, link.Link, link.Addr, patient)
		u, err := h.NewUD(&ud.Config{MaxPeers: maxPeers})
		check(t, err)
		address := func(i int) ud.Addr {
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
				for ahs, seen := int64(objects(h).AHs), most.Load(); ahs > seen && !most.CompareAndSwap(seen, ahs); {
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
		wantEqual(t, "peers", s.Peers, maxPeers)
		wantEqual(t, "evictions", int(s.Evicted), peers-maxPeers)
		// A peer takes about 1 KiB, and the tables may still be finding their size.
		if allowed := 128<<10 + 256*maxPeers; grown > allowed {
			t.Errorf("the heap grew by %d bytes over the last %d peers; want %d at most", grown, peers-peers/4, allowed)
		}
		check(t, u.SendTo(t.Context(), nil, address(0))) // long since evicted
		t.Logf("%d peers, %d evictions, %d AHs at most, heap grew by %d bytes", peers, s.Evicted, most.Load(), grown)
	})
}

func heapInUse() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // for what pools held
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestNoSendFailsForAPeerThatIsRetiredUnderIt(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		const senders, each = 4, 100
		ctx, h := cmtest.Context(t), newHost(t, m)
		u, err := h.NewUD(&ud.Config{MaxPeers: 1})
		check(t, err)
		var sinks [senders]*ud.Endpoint
		for i := range sinks {
			sinks[i], err = h.NewUD(nil)
			check(t, err)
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
