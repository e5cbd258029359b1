package ud_test

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// wantOpError wants the error that package net would give.
func wantOpError(t *testing.T, err error, op string, target error) {
	t.Helper()
	require.ErrorIs(t, err, target)
	e, ok := err.(*net.OpError)
	require.True(t, ok, "%#v is no *net.OpError", err)
	require.Equal(t, op, e.Op)
	require.Equal(t, target == os.ErrDeadlineExceeded, e.Timeout())
}

func wantPacket(t *testing.T, c net.PacketConn, room int, want string) net.Addr {
	t.Helper()
	p := make([]byte, room)
	n, from, err := c.ReadFrom(p)
	require.NoError(t, err)
	require.Equal(t, want, string(p[:n]))
	return from
}

func readErr(c net.PacketConn) (int, error) {
	n, _, err := c.ReadFrom(make([]byte, 16))
	return n, err
}

func TestPacketConnBehavesAsAUDPSocket(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		h := m.NewHost(t)
		a, b := newUD(t, h, &ud.Config{MTU: 512}).PacketConn(), newUD(t, h, &ud.Config{RecvDepth: 1}).PacketConn()
		to := b.LocalAddr().(ud.Addr)
		for _, addr := range []net.Addr{to, &to} {
			n, err := a.WriteTo([]byte("question"), addr)
			require.NoError(t, err)
			require.Equal(t, 8, n)
			require.NoError(t, errOf(b.WriteTo([]byte("answer"), wantPacket(t, b, 5, "quest"))))
			from := wantPacket(t, a, 100, "answer")
			assert.Equal(t, b.LocalAddr(), from)
			assert.Equal(t, "rdma-ud", from.Network())
		}
		assert.Equal(t, 512, a.MaxPayload())
		wantOpError(t, errOf(a.WriteTo(make([]byte, 513), to)), "write", ud.ErrTooLarge)
		for _, addr := range []net.Addr{nil, (*ud.Addr)(nil), &net.UDPAddr{}, ud.Addr{}} {
			wantOpError(t, errOf(a.WriteTo(nil, addr)), "write", os.ErrInvalid)
		}

		blocked := cmtest.Go(func() (int, error) { return readErr(a) })
		require.NoError(t, errors.Join(a.SetWriteDeadline(time.Unix(1, 0)), a.Close(), a.Close()))
		wantOpError(t, errOf(blocked()), "read", net.ErrClosed)
		wantOpError(t, errOf(a.WriteTo(nil, to)), "write", net.ErrClosed)
		wantOpError(t, a.SetDeadline(time.Time{}), "set", net.ErrClosed)
	})
}

func TestPacketConnDeadlinesInterruptAndClear(t *testing.T) {
	device.Logic(t)
	_, h := oneHost(t)
	c := newUD(t, h, nil).PacketConn()
	self := c.LocalAddr()
	for _, left := range []time.Duration{-time.Hour, 20 * time.Millisecond} {
		require.NoError(t, c.SetDeadline(time.Now().Add(time.Hour)))
		first, second := cmtest.Go(func() (int, error) { return readErr(c) }), cmtest.Go(func() (int, error) { return readErr(c) })
		<-briefly(t).Done() // they fail alike if they have not blocked yet
		require.NoError(t, c.SetReadDeadline(time.Now().Add(left)))
		wantOpError(t, errOf(first()), "read", os.ErrDeadlineExceeded)
		wantOpError(t, errOf(second()), "read", os.ErrDeadlineExceeded)
	}
	require.NoError(t, errOf(c.WriteTo([]byte("kept"), self)))
	wantOpError(t, errOf(readErr(c)), "read", os.ErrDeadlineExceeded)
	require.NoError(t, c.SetWriteDeadline(time.Unix(1, 0)))
	wantOpError(t, errOf(c.WriteTo([]byte("late"), self)), "write", os.ErrDeadlineExceeded)

	require.NoError(t, c.SetDeadline(time.Time{}))
	require.NoError(t, errOf(c.WriteTo([]byte("again"), self)))
	wantPacket(t, c, 10, "kept")
	wantPacket(t, c, 10, "again")
}

func TestGarbageInTheHeaderAreaCostsAtMostOneDatagram(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := newUD(t, h, nil), newUD(t, h, nil)
	send := func(text string, edit func(*[uverbs.GRHSize]byte)) {
		require.NoError(t, a.SendTo(ctx, []byte(text), at(b, h.Link.Addr)))
		require.NoError(t, b.WithHeader(ctx, edit))
	}
	for _, first := range []byte{0xff, 0x45, 0x60} {
		send("as from hardware", func(area *[uverbs.GRHSize]byte) {
			copy(area[:20], payload(int(first), 20))
			area[0] = first
			setIPv4Checksum(area[20:]) // which soft-RoCE leaves out within one device
		})
		assert.Equal(t, at(a, h.Link.Addr), wantPacket(t, b.PacketConn(), 20, "as from hardware"), "garbage that starts with %#x", first)
	}
	send("unreadable", func(area *[uverbs.GRHSize]byte) { clear(area[:]) })
	require.NoError(t, a.SendTo(ctx, []byte("next"), b.LocalAddr()))
	wantPacket(t, b.PacketConn(), 20, "next")
	assert.EqualValues(t, 1, b.Stats().Dropped)
}

func TestHopLimitAndTrafficClassAreInThePacket(t *testing.T) {
	ctx, h := oneHost(t)
	device.RequireIsolated(t) // a real host may have no IPv6
	b := newUD(t, h, nil)
	for _, c := range []struct {
		cfg   *ud.Config
		class byte
	}{{nil, 0}, {&ud.Config{TrafficClass: 0xb8}, 0xb8}} {
		a := newUD(t, h, c.cfg)
		for _, ip := range []netip.Addr{h.Link.Addr, h.Link.Addr6} {
			require.NoError(t, errOf(a.PacketConn().WriteTo(nil, at(b, ip))))
			require.NoError(t, b.WithHeader(ctx, func(area *[uverbs.GRHSize]byte) {
				hops, class := area[7], area[0]<<4|area[1]>>4
				if ip.Is4() {
					hops, class = area[28], area[21]
				}
				assert.EqualValues(t, 64, hops, "the route's hop limit, to %v", ip)
				assert.Equal(t, c.class, class, ip)
			}))
			wantDatagram(t, ctx, b, nil)
		}
	}
}

// setIPv4Checksum completes a header of 20 bytes.
func setIPv4Checksum(header []byte) {
	header[10], header[11] = 0, 0
	var sum uint32
	for i := 0; i < 20; i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum))
}
