package cr

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
)

func TestHandshakeOnEveryFamily(t *testing.T) {
	for _, c := range []struct {
		name   string
		listen netip.AddrPort
		dial   string
	}{
		{"IPv4", loopback4, "127.0.0.1"},
		{"IPv6", loopback6, "::1"},
		{"mapped", netip.MustParseAddrPort("[::ffff:127.0.0.1]:0"), "::ffff:127.0.0.1"},
		{"wildcard IPv4", netip.AddrPort{}, "127.0.0.1"},
		{"wildcard IPv6", netip.AddrPort{}, "::1"},
		{"zone", netip.MustParseAddrPort("[::1%lo]:0"), "::1%1"},
	} {
		for typ, sockets := range map[QPType]int{RC: 2, UD: 0} {
			t.Run(fmt.Sprint(c.name, " ", typ), func(t *testing.T) {
				p := newPoller(t, Config{})
				l, err := p.Listen(c.listen)
				require.NoError(t, err)
				fds, ip := openFDs(t), netip.MustParseAddr(c.dial)
				d, a := connectPair(t, p, l, netip.AddrPortFrom(ip, l.Addr().Port()), typ)

				want := netip.AddrPortFrom(ip.Unmap().WithZone(""), l.Addr().Port())
				if a.LocalAddr() != want || a.RemoteAddr() != d.LocalAddr() || d.RemoteAddr().Addr() != ip.Unmap() {
					t.Errorf("dialer %v to %v, acceptor %v to %v", d.LocalAddr(), d.RemoteAddr(), a.LocalAddr(), a.RemoteAddr())
				}
				if n := openFDs(t) - fds; n != sockets {
					t.Errorf("%d sockets are open, want %d", n, sockets)
				}
				if s := p.Stats(); s.Records[StateConnected] != 2 || len(s.Records) != 1 {
					t.Errorf("records: %v", s.Records)
				}
				d.Disconnect()
				a.Destroy()
				awaitEmpty(t, p)
				a.Peer().PrivateData[0] = 'j'
				require.Equal(t, message(typ, 1, "hello"), a.Peer())
				require.Equal(t, message(typ, 2, "welcome"), d.Peer())
				if s := p.Stats(); s.Reaped != 2 || s.HandshakesFailed != 0 || openFDs(t) != fds {
					t.Errorf("%+v, and %d sockets", s, openFDs(t)-fds)
				}
			})
		}
	}
}

func TestDialerAgainstCapturedListener(t *testing.T) {
	x := captures(t)[0]
	peer, request, result := dialRaw(bounded(t), t, newPoller(t, Config{}), captured(RC, 0x18, 4, "hello"))
	port := peer.RemoteAddr().(*net.TCPAddr).Port
	require.Equal(t, patched(x[0], 66, byte(port>>8), byte(port), 127, 0, 0, 1), request)
	peer.drip(x[1])
	d := receive(t, result)
	require.NoError(t, d.err)
	require.Equal(t, captured(RC, 0x16, 4, "welcome"), d.r.Peer())
	require.NoError(t, d.r.Confirm())
	require.Equal(t, x[2], peer.read(4))
	d.r.Disconnect()
	peer.expectClose(x[3])
}

func TestRejectionReachesTheDialer(t *testing.T) {
	p, l := newListener(t, Config{})
	full := strings.Repeat("b", MaxPrivateData)
	for _, c := range []struct {
		data      string
		byManager bool
	}{{"", false}, {full, false}, {"", true}} {
		result := startConnect(bounded(t), p, l.Addr(), message(RC, 1, "hello"))
		r := next(t, l)
		if err := r.Reject([]byte(full + "b")); err == nil || r.State() != StateAcceptingData {
			t.Fatalf("69 bytes give %v and state %v", err, r.State())
		}
		if c.byManager {
			require.NoError(t, r.Refuse())
		} else {
			require.NoError(t, r.Reject([]byte(c.data)))
		}
		err := receive(t, result).err
		reject, ok := errors.AsType[*RejectError](err)
		if !ok || string(reject.PrivateData) != c.data || reject.ByManager != c.byManager ||
			!strings.Contains(err.Error(), c.data) || strings.Contains(err.Error(), "manager") != c.byManager {
			t.Fatalf("want %+v, got %v", c, err)
		}
		require.ErrorIs(t, r.Refuse(), net.ErrClosed)
	}
	awaitEmpty(t, p)
	if n := p.Stats().HandshakesFailed; n != 6 {
		t.Errorf("%d handshakes failed, want 6", n)
	}
}

// failedDial checks the error, and that Connect left nothing as it returned.
func failedDial(t *testing.T, p *Poller, result <-chan dialResult, want error) {
	t.Helper()
	d := receive(t, result)
	require.ErrorIs(t, d.err, want)
	if s := p.Stats(); d.r != nil || len(s.Records) != 0 || errors.Is(d.err, io.EOF) {
		t.Fatalf("%v, with record %v and counts %v", d.err, d.r, s.Records)
	}
}

func TestMalformedRepliesFailTheDial(t *testing.T) {
	valid := wire(t, dcm.OpReply, message(RC, 2, ""))
	cases := malformed(valid)
	cases["UD for RC"] = wire(t, dcm.OpReply, message(UD, 2, ""))
	for name, reply := range cases {
		t.Run(name, func(t *testing.T) {
			p := newPoller(t, Config{})
			peer, _, result := dialRaw(bounded(t), t, p, message(RC, 1, ""))
			peer.write(reply)
			want := ErrProtocol
			if strings.HasPrefix(string(reply), string(valid)) {
				want = record.ErrPeerLeft
			}
			failedDial(t, p, result, want)
			peer.expectClose(nil)
		})
	}
}

func TestListenerThatDiesAtEachStep(t *testing.T) {
	reply := wire(t, dcm.OpReply, message(RC, 2, "welcome"))
	for _, die := range []func(rawPeer){rawPeer.hangUp, rawPeer.reset} {
		p := newPoller(t, Config{})
		for _, sent := range []int{0, 1, 20, headerSize, len(reply) - 1} {
			peer, _, result := dialRaw(bounded(t), t, p, message(RC, 1, ""))
			peer.write(reply[:sent])
			die(peer)
			failedDial(t, p, result, ErrNoReply)
		}

		l, addr := rawListen(t)
		_, err := p.Connect(bounded(t), addr, func(netip.AddrPort) (Message, error) {
			c, err := l.AcceptTCP()
			die(newRawPeer(t, c, err))
			return message(RC, 1, ""), nil
		})
		require.ErrorIs(t, err, ErrNoReply)

		peer, _, result := dialRaw(bounded(t), t, p, message(RC, 1, ""))
		peer.write(reply)
		d := receive(t, result)
		require.NoError(t, d.err)
		die(peer)
		receive(t, d.r.Reaped())
		require.ErrorIs(t, d.r.Confirm(), record.ErrPeerLeft)
	}
}

// boundPort returns a TCP socket that holds a port and does not listen yet.
func boundPort(t *testing.T) (int, netip.AddrPort) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	require.NoError(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: loopback4.Addr().As4()}))
	addr, err := sys.Socket(fd).LocalAddr()
	require.NoError(t, err)
	return fd, addr
}

// stuckPort returns a listener whose backlog is full, so that it drops SYNs.
func stuckPort(t *testing.T) (int, netip.AddrPort) {
	fd, addr := boundPort(t)
	require.NoError(t, unix.Listen(fd, 0))
	rawDial(t, addr)
	eventually(t, "the backlog is full", func() bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return n == 1
	})
	return fd, addr
}

func TestDialThatCannotStartNamesTheCause(t *testing.T) {
	p := newPoller(t, Config{})
	_, addr := boundPort(t)
	ctx, m := bounded(t), message(RC, 1, "")
	failedDial(t, p, startConnect(ctx, p, addr, m), unix.ECONNREFUSED)
	failedDial(t, p, startConnect(ctx, p, netip.AddrPort{}, m), unix.EINVAL)
	failedDial(t, p, startConnect(ctx, p, netip.MustParseAddrPort("[::1%no-such-if]:0"), m), unix.ENODEV)

	_, addr = rawListen(t)
	noGID := errors.New("no GID")
	_, err := p.Connect(ctx, addr, func(netip.AddrPort) (Message, error) { return Message{}, noGID })
	require.ErrorIs(t, err, noGID)
	badMTU := m
	badMTU.MTU = 1500
	for cause, request := range map[string]func(netip.AddrPort) (Message, error){
		"nil":       nil,
		"MTU 1500":  offering(badMTU),
		"QP number": offering(message(RC, 0, "")),
		"QP type":   offering(message(3, 1, "")),
		"69 bytes":  offering(message(RC, 1, strings.Repeat("x", 69))),
	} {
		if _, err := p.Connect(ctx, addr, request); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want an error about %q, got %v", cause, err)
		}
	}
	if s := p.Stats(); len(s.Records) != 0 {
		t.Errorf("records left: %v", s.Records)
	}
}

func TestRequestWaitsForASlowTCPConnect(t *testing.T) {
	p := newPoller(t, Config{})
	fd, addr := stuckPort(t)
	result := startConnect(bounded(t), p, addr, message(RC, 1, ""))
	eventually(t, "the request is held back", func() bool {
		c, found := p.records.Find(1).(*conn)
		if found {
			c.locked(func() { found = c.request != nil })
		}
		return found
	})
	require.NoError(t, unix.Listen(fd, 8)) // the retransmitted SYN finds room
	awaitCount(t, p, StateRepPending, 1)
	require.NoError(t, unix.Shutdown(fd, unix.SHUT_RDWR))
	failedDial(t, p, result, ErrNoReply)
}

func TestDialCancelledAtEachStep(t *testing.T) {
	p, m := newPoller(t, Config{}), message(RC, 1, "")
	_, stuck := stuckPort(t)
	ctx, cancel := context.WithCancel(bounded(t))
	result := startConnect(ctx, p, stuck, m)
	awaitCount(t, p, StateConnPending, 1)
	cancel()
	failedDial(t, p, result, context.Canceled)
	failedDial(t, p, startConnect(ctx, p, stuck, m), context.Canceled)

	ctx, cancel = context.WithCancel(bounded(t))
	defer cancel()
	l, addr := rawListen(t)
	_, err := p.Connect(ctx, addr, func(netip.AddrPort) (Message, error) { cancel(); return m, nil })
	require.ErrorIs(t, err, context.Canceled)
	c, err := l.AcceptTCP()
	newRawPeer(t, c, err).expectClose(nil)

	ctx, cancelWait := context.WithCancel(bounded(t))
	peer, _, result := dialRaw(ctx, t, p, m)
	cancelWait()
	failedDial(t, p, result, context.Canceled)
	peer.expectClose(nil)
}

func TestDialTimesOutAtEachStep(t *testing.T) {
	p, m := newPoller(t, Config{HandshakeTimeout: 100 * time.Millisecond}), message(RC, 1, "")
	_, stuck := stuckPort(t)
	_, mute := rawListen(t)
	for _, addr := range []netip.AddrPort{stuck, mute} {
		start := time.Now()
		failedDial(t, p, startConnect(bounded(t), p, addr, m), os.ErrDeadlineExceeded)
		if d := time.Since(start); d < 100*time.Millisecond {
			t.Errorf("timed out after only %v", d)
		}
	}

	p = newPoller(t, Config{})
	peer, _, result := dialRaw(bounded(t), t, p, m)
	peer.write(wire(t, dcm.OpReply, m))
	d := receive(t, result)
	require.NoError(t, d.err)
	fireTimer(d.r)
	peer.expectClose(nil)
	require.ErrorIs(t, d.r.Confirm(), os.ErrDeadlineExceeded)
}
