package cr

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/dcm"
)

var heartbeat = []byte{0xff}

func announcing(heartbeats bool) Message {
	m := message(RC, 1, "")
	dcm.ExtensionOf(&m).Heartbeats = heartbeats
	return m
}

// eachRole runs test on a connected record of a dialer and of a listener.
func eachRole(t *testing.T, keepAlive time.Duration, ours, theirs bool, test func(rawPeer, *Record)) {
	p, l := newListener(t, Config{KeepAlive: keepAlive})
	wantFlags := map[bool]byte{true: 2}[ours]

	peer, request, result := dialRaw(bounded(t), t, p, announcing(ours))
	assert.Equal(t, wantFlags, request[34])
	peer.write(wire(t, dcm.OpReply, announcing(theirs)))
	d := receive(t, result)
	require.NoError(t, d.err)
	require.NoError(t, d.r.Confirm())
	peer.read(len(readyWord))
	test(peer, d.r)

	peer = rawDial(t, l.Addr())
	peer.write(wire(t, dcm.OpRequest, announcing(theirs)), readyWord)
	r := next(t, l)
	require.NoError(t, r.Accept(bounded(t), announcing(ours)))
	assert.Equal(t, wantFlags, peer.read(headerSize)[34])
	test(peer, r)
}

// beat has r send its next heartbeat now.
func beat(t *testing.T, peer rawPeer, r *Record) {
	fireTimer(r)
	require.Equal(t, heartbeat, peer.read(1))
}

func TestHeartbeatsGoBothWaysAndLeaveACloseClean(t *testing.T) {
	eachRole(t, time.Hour, true, true, func(peer rawPeer, r *Record) {
		for range 2 {
			peer.write(heartbeat)
			beat(t, peer, r)
		}
		peer.write(heartbeat, heartbeat, disconnectWord)
		assert.NoError(t, receive(t, watchDisconnect(r)))
	})
}

func TestAHeartbeatThatMeetsAResetLeavesACloseClean(t *testing.T) {
	eachRole(t, time.Hour, true, true, func(peer rawPeer, r *Record) {
		resume := stall(t, r.conn().p)
		peer.write(disconnectWord)
		peer.reset()
		eventually(t, "the reset has arrived", func() bool {
			fds := []unix.PollFd{{Fd: int32(r.fd())}}
			_, _ = unix.Poll(fds, 0)
			return fds[0].Revents&unix.POLLHUP != 0
		})
		r.conn().heartbeat()
		resume()
		assert.NoError(t, receive(t, watchDisconnect(r)))
	})
}

func TestHeartbeatsNeedBothAnnouncements(t *testing.T) {
	for _, ours := range []bool{true, false} {
		eachRole(t, time.Hour, ours, !ours, func(peer rawPeer, r *Record) {
			assert.False(t, hasTimer(r))
			peer.write(heartbeat)
			assert.ErrorIs(t, receive(t, watchDisconnect(r)), ErrProtocol)
		})
	}
}

func TestWithoutKeepAliveHeartbeatsAreOnlyTaken(t *testing.T) {
	eachRole(t, -1, true, true, func(peer rawPeer, r *Record) {
		assert.False(t, hasTimer(r))
		peer.write(heartbeat, disconnectWord)
		assert.NoError(t, receive(t, watchDisconnect(r)))
	})
}

func TestAHeartbeatAndItsTimeLimitFitInKeepAlive(t *testing.T) {
	eachRole(t, 0, true, true, func(peer rawPeer, r *Record) {
		beat(t, peer, r)
		timeout, err := unix.GetsockoptInt(r.fd(), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT)
		require.NoError(t, err)
		assert.Equal(t, 10*time.Second, r.conn().heartbeatInterval())
		assert.Equal(t, 20000, timeout)
	})
	var lost []<-chan error
	eachRole(t, 2*time.Second, true, true, func(peer rawPeer, r *Record) {
		deafen(t, peer)
		lost = append(lost, watchDisconnect(r))
	})
	for _, c := range lost {
		assert.ErrorIs(t, receive(t, c), unix.ETIMEDOUT)
	}
}
