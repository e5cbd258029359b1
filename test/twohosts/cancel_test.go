package twohosts

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestCancelledReadLeavesItsBufferAlone(t *testing.T) {
	device.OneKernel(t, "it waits out a long delay")
	rxe.CheckLeaks(t)
	peer := rxe.RequirePeer(t)
	s, host := startServer(peer, cmtest.SCM), openWire(t, peer, cmtest.SCM)
	for name, due := range map[string]func(buf []byte) bool{
		"before its data": func([]byte) bool { return goroutinesIn(waitingForDevice) > 0 },
		"amid its data":   func(buf []byte) bool { return buf[0] != 0 },
	} {
		// A read that outran its cancellation shows nothing, so it is given a longer way.
		for delay := 100 * time.Millisecond; !cancelRead(t, peer, s, host, delay, due); delay *= 2 {
			require.LessOrEqual(t, delay, 3*time.Second, "no read was cancelled %s", name)
		}
	}
}

// cancelRead cancels a read when that is due, checks that its buffer stays as it
// is from then on, and reports whether data for it arrived afterwards.
func cancelRead(t *testing.T, peer *rxe.Peer, s server, d cmtest.Adapter, delay time.Duration, due func([]byte) bool) bool {
	cfg := &rc.Config{AckTimeout: 10 * time.Second}
	ep, remote := s.dialShared(t, d, cfg)
	other := s.dial(t, d, echo, cfg)
	buf := register(t, ep, make([]byte, sharedSize))
	received := "/sys/class/net/" + peer.Local.Netdev + "/statistics/rx_bytes"
	peer.SetDelay(delay)
	defer peer.Restore()

	ctx, cancel := context.WithCancel(cmtest.Context(t))
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- ep.Read(ctx, buf, remote, 0) }()
	cmtest.Eventually(t, "the read is under way", func() bool { return due(buf.Bytes()) || len(result) > 0 })
	cancel()
	err := <-result
	if err == nil {
		return false
	}
	before := counter(t, received)
	for i := range buf.Bytes() {
		buf.Bytes()[i] = 0xa5
	}
	checkCause(t, "Read", err, context.Canceled)
	checkCause(t, "a later Send", ep.Send(t.Context(), nil), rc.ErrAborted)

	// The wire keeps packets in order, so it is drained once an echo comes by itself.
	const alone = 16 << 10
	now := before
	for last := now - alone; now-last >= alone; last, now = now, counter(t, received) {
		checkEcho(t, other)
	}
	require.Equal(t, buf.Len(), bytes.Count(buf.Bytes(), []byte{0xa5}), "bytes of the buffer that stayed as they were after Read had returned")
	t.Logf("%d bytes arrived after Read had returned", now-before)
	return now-before >= alone
}
