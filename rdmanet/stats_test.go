package rdmanet

import (
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestFiguresOutliveConnectionsAndDevices(t *testing.T) {
	device.Logic(t)
	l := listenWith(t, Listen, begin(t))
	client, server := pairing{Listen, patient.Dial, true}.connect(t, l)
	pairing{Listen, net.Dial, false}.connect(t, l)
	require.NoError(t, errors.Join(errOf(io.WriteString(client, "hello")), errOf(io.ReadFull(server, make([]byte, 5)))))

	sent := map[string]uint64{} // by the peer's address
	for _, c := range Connections() {
		assert.Equal(t, manager.StateOpen, c.State)
		assert.Equal(t, device.Require(t).Name, c.Device)
		sent[c.Remote] = c.Stats.BytesSent
	}
	assert.Equal(t, map[string]uint64{client.RemoteAddr().String(): 5, server.RemoteAddr().String(): 0}, sent)
	want := Stats{
		RDMA: Counts{Dialed: 1, Accepted: 1}, TCP: Counts{Accepted: 1},
		Traffic: rc.Stats{BytesSent: 5, BytesReceived: 5, MessagesSent: 1, MessagesReceived: 1, Writes: 1},
	}
	assert.Equal(t, want, ReadStats())

	require.NoError(t, errors.Join(client.Close(), server.Close(), l.Close()))
	awaitReleased(t)
	text, err := json.Marshal(map[string]any{"Stats": ReadStats(), "Connections": Connections()})
	require.NoError(t, err)
	var got struct{ Stats Stats }
	require.NoError(t, json.Unmarshal(text, &got))
	assert.Equal(t, want, got.Stats)
	assert.Contains(t, string(text), `"Connections":[]`)
}

func TestHealthChecksAreNoFailures(t *testing.T) {
	device.Logic(t)
	var book cmtest.Logbook
	l, err := (&ListenConfig{Logger: book.Logger()}).Listen(t.Context(), "tcp", begin(t))
	require.NoError(t, err)
	defer l.Close()
	for _, dial := range []dialFunc{net.Dial, (&Dialer{RequireRDMA: true, Logger: book.Logger()}).Dial} {
		require.NoError(t, dialWith(t, dial, l.Addr().String()).Close())
		c := accept(t, l)
		assert.Equal(t, io.EOF, errOf(c.Read(make([]byte, 1))))
		require.NoError(t, c.Close())
	}
	require.NoError(t, l.Close())
	assert.Empty(t, book.AtLeast(slog.LevelInfo))
	assert.Equal(t, Stats{RDMA: Counts{Dialed: 1, Accepted: 1}, TCP: Counts{Accepted: 1}}, ReadStats())
}

func TestKilledServerIsNoticedLoggedAndCountedOnce(t *testing.T) {
	device.OneKernel(t, "it waits for a keep-alive")
	var book cmtest.Logbook
	server := device.Start(t, "serve", begin(t))
	address := server.ReadLine()
	c := wantEcho(t, &Dialer{RequireRDMA: true, KeepAlive: 2 * time.Second, Logger: book.Logger()}, address, true)
	server.Kill()
	cmtest.Eventually(t, "it is logged with no call", func() bool { return len(book.AtLeast(slog.LevelInfo)) > 0 })
	assert.Error(t, poolCheck(c))
	assert.ErrorIs(t, errOf(c.Read(make([]byte, 1))), syscall.ECONNRESET)
	assert.Equal(t, manager.StateFailed, Connections()[0].State)
	_ = c.Close() // it may report the failure
	lines := book.AtLeast(slog.LevelInfo)
	require.Len(t, lines, 1)
	assert.Equal(t, []string{"connection failed", address}, []string{lines[0].Msg, lines[0].Remote})
	assert.NotEmpty(t, lines[0].Err)
	assert.EqualValues(t, 1, ReadStats().ConnectionsFailed)
}
