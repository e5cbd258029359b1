package twohosts

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

// loseTwoPercent makes the wire lossy, and returns the check that this host
// has had to send something again since.
func loseTwoPercent(t *testing.T, peer *rxe.Peer) (checkResent func()) {
	path := "/sys/class/infiniband/" + peer.Local.Name + "/ports/1/hw_counters/completer_retry_err"
	before, start := counter(t, path), time.Now()
	peer.SetLoss(0.02)
	return func() {
		t.Helper()
		resent := counter(t, path) - before
		t.Logf("%d retransmissions in %v", resent, time.Since(start).Round(time.Millisecond))
		assert.NotZero(t, resent, "the wire lost nothing")
	}
}

func TestEveryOperationSurvivesLoss(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		peer := rxe.RequirePeer(t)
		ep, remote := startServer(peer, m).dialShared(t, openWire(t, peer, m), &rc.Config{AckTimeout: quickAck})
		ctx, random := cmtest.Context(t), rand.New(rand.NewPCG(1, 2))
		checkResent := loseTwoPercent(t, peer)

		// Each message is another stretch of the pattern, so none can pass for another.
		source, messages := pattern(sharedSize), make([][]byte, 100)
		for i := range messages {
			messages[i] = source[i:][:1+random.IntN(ep.Info().MaxMessage)]
		}
		sent := cmtest.Go(func() (n int, err error) {
			for ; n < len(messages) && err == nil; n++ {
				err = ep.Send(ctx, messages[n])
			}
			return n, err
		})
		for _, message := range messages {
			checkRecv(t, ep, message)
		}
		require.NoError(t, errorOf(sent()))

		// An addition that was sent twice must count once.
		for i := range uint64(30) {
			old, err := ep.FetchAdd(ctx, remote, 0, 1)
			require.NoError(t, err)
			require.Equal(t, i, old-binary.NativeEndian.Uint64(source))
		}

		const size = 128 << 10
		written, read := register(t, ep, source[size:][:size]), register(t, ep, make([]byte, size))
		require.NoError(t, ep.Write(ctx, written, remote, 0))
		require.NoError(t, ep.Read(ctx, read, remote, 0))
		assert.True(t, bytes.Equal(read.Bytes(), written.Bytes()), "what was read back differs from what was written")
		checkResent()
		peer.Restore()
	})
}

// Soft-RoCE gives up after seven losses between two acknowledgements, whatever got through meanwhile.
func TestLongWritesAreAcknowledgedEvery16Packets(t *testing.T) {
	const size = 512 << 10
	peer := rxe.RequirePeer(t)
	server, host := startServer(peer, cmtest.SCM), openWire(t, peer, cmtest.SCM)
	received := func() int {
		return counter(t, "/sys/class/infiniband/"+peer.Local.Name+"/ports/1/hw_counters/rcvd_pkts")
	}

	ep, remote := server.dialShared(t, host, nil)
	want, before := size/int(ep.Info().MTU)/16, received()
	require.NoError(t, ep.Write(cmtest.Context(t), register(t, ep, pattern(size)), remote, 0))
	assert.GreaterOrEqual(t, received()-before, want, "acknowledgements of a Write")

	// The peer's frames that return credits arrive here too, so the stream counts its own frames.
	conn := server.dialStream(t, host, digest, nil)
	frames := conn.Stats().MessagesSent
	require.NoError(t, errorOf(conn.Write(pattern(size))))
	assert.GreaterOrEqual(t, int(conn.Stats().MessagesSent-frames), want, "frames of a stream")
}

func TestStreamSurvivesLoss(t *testing.T) {
	device.OneKernel(t, "TestEveryOperationSurvivesLoss tries each kernel's retransmission")
	size := cmtest.Scale(1<<20, 64<<20)
	rxe.CheckLeaks(t)
	peer := rxe.RequirePeer(t)
	conn := startServer(peer, cmtest.SCM).dialStream(t, openWire(t, peer, cmtest.SCM), digest, &rc.StreamConfig{AckTimeout: quickAck})
	data, random := pattern(size), rand.New(rand.NewPCG(3, 4))
	want := sha256.Sum256(data)
	checkResent := loseTwoPercent(t, peer)

	for len(data) > 0 {
		require.NoError(t, conn.SetDeadline(time.Now().Add(cmtest.Patience)))
		n, err := conn.Write(data[:min(len(data), 1+random.IntN(1<<(4+random.IntN(15))))])
		data = data[n:]
		require.NoError(t, err, "after %d bytes: %v", size-len(data), err)
	}
	require.NoError(t, conn.CloseWrite())
	got, err := io.ReadAll(conn)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(got, want[:]), "the server's SHA-256 of %d bytes is %x, want %x", size, got, want)
	checkResent()
	peer.Restore()
}
