package cr

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/dcm"
)

func TestDisconnectTellsCleanFromCrash(t *testing.T) {
	for _, c := range []struct {
		name string
		act  func(rawPeer)
		want error
	}{
		{"word", func(c rawPeer) { c.write(disconnectWord); c.expectClose(disconnectWord) }, nil},
		{"word and reset", func(c rawPeer) { c.write(disconnectWord); c.reset() }, nil},
		{"EOF", rawPeer.hangUp, errPeerCrashed},
		{"reset", rawPeer.reset, unix.ECONNRESET},
		{"half a word and EOF", func(c rawPeer) { c.write(disconnectWord[:2]); c.hangUp() }, errPeerCrashed},
		{"half a word", func(c rawPeer) { c.write(disconnectWord[:2]); c.expectClose(disconnectWord) }, ErrProtocol},
		{"stray byte", func(c rawPeer) { c.write([]byte("x")); c.expectClose(disconnectWord) }, ErrProtocol},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, l := newListener(t, Config{})
			fds := openFDs(t)
			peer, r := connectRaw(t, l)
			gone := watchDisconnect(r)
			c.act(peer)
			err := receive(t, gone)
			require.ErrorIs(t, err, c.want)
			peer.hangUp()
			if errors.Is(err, io.EOF) || r.State() != StateDisconnected || r.Err() != nil || openFDs(t) != fds {
				t.Errorf("%v: state %v, Err %v, %d sockets", err, r.State(), r.Err(), openFDs(t)-fds)
			}
			if late := watchDisconnect(r); len(late) != 1 || <-late != err {
				t.Error("a late OnDisconnect was not told the same at once")
			}
		})
	}
}

func TestOnlyThePeerHearsOfALocalClose(t *testing.T) {
	p, l := newListener(t, Config{})
	for i := range 200 {
		local, remote := connectPair(t, p, l, l.Addr(), RC)
		if i&1 != 0 {
			local, remote = remote, local
		}
		unheard, heard := watchDisconnect(local), watchDisconnect(remote)
		if i&2 != 0 {
			local.Disconnect()
			require.NoError(t, receive(t, heard))
		} else {
			local.Destroy()
			require.ErrorIs(t, receive(t, heard), errPeerCrashed)
		}
		remote.Disconnect()
		receive(t, local.Reaped())
		receive(t, remote.Reaped())
		if len(unheard)+len(heard) != 0 {
			t.Fatal("OnDisconnect ran for a local close, or twice")
		}
	}
}

func TestDisconnectWithUnreadInputSendsNoReset(t *testing.T) {
	p, l := newListener(t, Config{})
	peer, r := connectRaw(t, l)
	resume := stall(t, p)
	peer.write(disconnectWord)
	eventually(t, "the input has arrived", func() bool {
		n, _ := unix.IoctlGetInt(r.fd(), unix.SIOCINQ)
		return n > 0
	})
	r.Disconnect()
	resume()
	got, err := io.ReadAll(peer)
	require.NoError(t, err)
	require.Equal(t, disconnectWord, got)
}

// deafen makes a socket drop every packet, as if its host had been cut off.
func deafen(t *testing.T, c rawPeer) {
	require.NoError(t, c.SetKeepAlive(false))
	raw, err := c.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) {
		eventually(t, "nothing is left to retransmit, which would be a sign of life", func() bool {
			n, _ := unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
			return n == 0
		})
		dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
		err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll)
	}))
	require.NoError(t, err)
}

func TestKeepAliveNoticesAPeerThatIsCutOff(t *testing.T) {
	p, l := newListener(t, Config{KeepAlive: 2 * time.Second})
	alive, _ := connectPair(t, p, l, l.Addr(), RC)
	peer, acceptor := connectRaw(t, l)
	deafen(t, peer)
	cutOff := []*Record{acceptor}

	for _, hearsConfirmation := range []bool{true, false} {
		peer, _, result := dialRaw(bounded(t), t, p, message(RC, 1, ""))
		peer.write(wire(t, dcm.OpReply, message(RC, 2, "")))
		d := receive(t, result)
		require.NoError(t, d.err)
		if hearsConfirmation {
			require.NoError(t, d.r.Confirm())
			peer.read(len(readyWord))
			deafen(t, peer)
		} else {
			deafen(t, peer)
			require.NoError(t, d.r.Confirm())
		}
		cutOff = append(cutOff, d.r)
	}
	for _, r := range cutOff {
		require.ErrorIs(t, receive(t, watchDisconnect(r)), unix.ETIMEDOUT)
	}
	if s := alive.State(); s != StateConnected {
		t.Errorf("an idle connection with a live peer is in %v", s)
	}
}

func TestKeepAliveIsOnUnlessNegative(t *testing.T) {
	for limit, want := range map[time.Duration][2]int{0: {1, 30000}, -1: {0, 0}, 1: {1, 2000}, 1000 * time.Hour: {1, 65534000}} {
		p, l := newListener(t, Config{KeepAlive: limit})
		d, a := connectPair(t, p, l, l.Addr(), RC)
		for _, r := range []*Record{d, a} {
			on, err := unix.GetsockoptInt(r.fd(), unix.SOL_SOCKET, unix.SO_KEEPALIVE)
			require.NoError(t, err)
			timeout, err := unix.GetsockoptInt(r.fd(), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT)
			require.NoError(t, err)
			if got := [2]int{on, timeout}; got != want {
				t.Errorf("KeepAlive %v sets %v, want %v", limit, got, want)
			}
		}
	}
}
