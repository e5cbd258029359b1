package ud_test

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// wantOpError wants the error that package net would give.
func wantOpError(t *testing.T, err error, op string, target error) {
	t.Helper()
	wantErr(t, err, target)
	if e, ok := err.(*net.OpError); !ok || e.Op != op || e.Timeout() != (target == os.ErrDeadlineExceeded) {
		t.Fatalf("got %#v, want a *net.OpError of %q", err, op)
	}
}

func wantPacket(t *testing.T, c net.PacketConn, room int, want string) net.Addr {
	t.Helper()
	p := make([]byte, room)
	n, from, err := c.ReadFrom(p)
	if err != nil || string(p[:n]) != want {
		t.Fatalf("got %q, %v, want %q", p[:n], err, want)
	}
	return from
}

func readErr(c net.PacketConn) (int, error) {
	n, _, err := c.ReadFrom(make([]byte, 16))
	return n, err
}

func TestPacketConnBehavesAsAUDPSocket(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		h := m.NewHost(t)
		a, b := newUD(t, h, &ud.Config{MTU: 512}).PacketConn(), newUD(t, h, &ud.Config{RecvDepth: 1}).PacketConn()
		to := b.LocalAddr().(ud.Addr)
		for _, addr := range []net.Addr{to, &to} {
			if n, err := a.WriteTo([]byte("question"), addr); n != 8 || err != nil {
				t.Fatalf("wrote %d, %v", n, err)
			}
			check(t, errOf(b.WriteTo([]byte("answer"), wantPacket(t, b, 5, "quest"))))
			if from := wantPacket(t, a, 100, "answer"); from != b.LocalAddr() || from.Network() != "rdma-ud" {
				t.Errorf("the answer came from %v", from)
			}
		}
		if a.MaxPayload() != 512 {
			t.Errorf("MaxPayload is %d", a.MaxPayload())
		}
		wantOpError(t, errOf(a.WriteTo(make([]byte, 513), to)), "write", ud.ErrTooLarge)
		for _, addr := range []net.Addr{nil, (*ud.Addr)(nil), &net.UDPAddr{}, ud.Addr{}} {
			wantOpError(t, errOf(a.WriteTo(nil, addr)), "write", os.ErrInvalid)
		}

		blocked := cmtest.Go(func() (int, error) { return readErr(a) })
		check(t, errors.Join(a.SetWriteDeadline(time.Unix(1, 0)), a.Close(), a.Close()))
		wantOpError(t, errOf(blocked()), "read", net.ErrClosed)
		wantOpError(t, errOf(a.WriteTo(nil, to)), "write", net.ErrClosed)
		wantOpError(t, a.SetDeadline(time.Time{}), "set", net.ErrClosed)
	})
}

func TestPacketConnDeadlinesInterruptAndClear(t *testing.T) {
	_, h := oneHost(t)
	c := newUD(t, h, nil).PacketConn()
	self := c.LocalAddr()
	for _, left := range []time.Duration{-time.Hour, 20 * time.Millisecond} {
		check(t, c.SetDeadline(time.Now().Add(time.Hour)))
		first, second := cmtest.Go(func() (int, error) { return readErr(c) }), cmtest.Go(func() (int, error) { return readErr(c) })
		<-briefly(t).Done() // they fail alike if they have not blocked yet
		check(t, c.SetReadDeadline(time.Now().Add(left)))
		wantOpError(t, errOf(first()), "read", os.ErrDeadlineExceeded)
		wantOpError(t, errOf(second()), "read", os.ErrDeadlineExceeded)
	}
	check(t, errOf(c.WriteTo([]byte("kept"), self)))
	wantOpError(t, errOf(readErr(c)), "read", os.ErrDeadlineExceeded)
	check(t, c.SetWriteDeadline(time.Unix(1, 0)))
	wantOpError(t, errOf(c.WriteTo([]byte("late"), self)), "write", os.ErrDeadlineExceeded)

	check(t, c.SetDeadline(time.Time{}))
	check(t, errOf(c.WriteTo([]byte("again"), self)))
	wantPacket(t, c, 10, "kept")
	wantPacket(t, c, 10, "again")
}

func TestGarbageInTheHeaderAreaCostsAtMostOneDatagram(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := newUD(t, h, nil), newUD(t, h, nil)
	send := func(text string, edit func(*[uverbs.GRHSize]byte)) {
		check(t, a.SendTo(ctx, []byte(text), at(b, h.Link.Addr)))
		check(t, b.WithHeader(ctx, edit))
	}
	for _, first := range []byte{0xff, 0x45, 0x60} {
		send("as from hardware", func(area *[uverbs.GRHSize]byte) {
			copy(area[:20], payload(int(first), 20))
			area[0] = first
			ud.SetIPv4Checksum(area[20:]) // which soft-RoCE leaves out within one device
		})
		if from := wantPacket(t, b.PacketConn(), 20, "as from hardware"); from != at(a, h.Link.Addr) {
			t.Errorf("with garbage that starts with %#x the sender is %v", first, from)
		}
	}
	send("unreadable", func(area *[uverbs.GRHSize]byte) { clear(area[:]) })
	check(t, a.SendTo(ctx, []byte("next"), b.LocalAddr()))
	if wantPacket(t, b.PacketConn(), 20, "next"); b.Stats().Dropped != 1 {
		t.Errorf("got %+v, want one drop", b.Stats())
	}
}

func TestHopLimitAndTrafficClassAreInThePacket(t *testing.T) {
	ctx, h := oneHost(t)
	rxe.RequireGuest(t) // a real host may have no IPv6
	b := newUD(t, h, nil)
	for _, c := range []struct {
		cfg   *ud.Config
		class byte
	}{{nil, 0}, {&ud.Config{TrafficClass: 0xb8}, 0xb8}} {
		a := newUD(t, h, c.cfg)
		for _, ip := range []netip.Addr{h.Link.Addr, h.Link.Addr6} {
			check(t, errOf(a.PacketConn().WriteTo(nil, at(b, ip))))
			check(t, b.WithHeader(ctx, func(area *[uverbs.GRHSize]byte) {
				hops, class := area[7], area[0]<<4|area[1]>>4
				if ip.Is4() {
					hops, class = area[28], area[21]
				}
				if hops != 64 || class != c.class {
					t.Errorf("to %v: hop limit %d and class %#x, want the route's 64 and %#x", ip, hops, class, c.class)
				}
			}))
			wantDatagram(t, ctx, b, nil)
		}
	}
}
