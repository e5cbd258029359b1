package ucm_test

import (
	"io"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/ucm"
)

// connectMany runs n dials, width at a time, and returns both sides' endpoints.
func (s server) connectMany(t *testing.T, client *ucm.Adapter, n, width int) (dialed, accepted []*rc.Endpoint) {
	dialed, accepted = make([]*rc.Endpoint, n), make([]*rc.Endpoint, n)
	var all sync.WaitGroup
	for worker := range width {
		all.Go(func() {
			for i := worker; i < n && !t.Failed(); i += width {
				var err error
				dialed[i], err = client.Dial(cmtest.Context(t), s.hostPort, nil, small)
				assert.NoError(t, err)
			}
		})
		all.Go(func() {
			for i := worker; i < n && !t.Failed(); i += width {
				req, err := s.listener.Next(cmtest.Context(t))
				if err == nil {
					accepted[i], err = req.Accept(cmtest.Context(t), nil, small)
				}
				assert.NoError(t, err)
			}
		})
	}
	all.Wait()
	require.False(t, t.Failed())
	return dialed, accepted
}

func wantAllEOF(t *testing.T, endpoints []*rc.Endpoint) {
	ctx := cmtest.Context(t)
	for _, ep := range endpoints {
		require.Equal(t, io.EOF, errOf(ep.Recv(ctx, nil)))
	}
}

func descriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestConnectionsUseNoDescriptorOrGoroutine(t *testing.T) {
	_, link := start(t)
	n := 100
	if !device.OnModel() { // the model would take many minutes
		n = cmtest.Rounds(100, 500, 10000)
	}
	s, client := serve(t, link, ucm.Config{KeepAlive: -1}), open(t, link.Name, ucm.Config{KeepAlive: -1})
	s.connect(t, client, s.hostPort)
	files, goroutines, began := descriptors(t), runtime.NumGoroutine(), time.Now()
	_, accepted := s.connectMany(t, client, n, 8)
	t.Logf("%d connections in %v", n, time.Since(began))
	assert.LessOrEqual(t, descriptors(t), files)
	cmtest.Eventually(t, "the workers have ended", func() bool { return runtime.NumGoroutine() <= goroutines })
	assert.Equal(t, map[cr.State]int{cr.StateConnected: n + 1}, s.Stats().Handshakes.Records)
	require.NoError(t, client.Close())
	wantAllEOF(t, accepted)
}

func TestMoreDialsAtOnceThanTheQueueHoldsAllSucceed(t *testing.T) {
	_, link := start(t)
	device.Logic(t)
	n := 550 // the handshake QP has 511 receives
	if device.Full() {
		n = 1000
	}
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	began := time.Now()
	dialed, _ := s.connectMany(t, client, n, n)
	t.Logf("%v, and %d messages repeated", time.Since(began), client.Stats().HandshakeMessagesRepeated+s.Stats().HandshakeMessagesRepeated)
	assert.Equal(t, map[cr.State]int{cr.StateConnected: n}, s.Stats().Handshakes.Records)
	assert.Zero(t, s.Stats().Handshakes.HandshakesFailed)
	require.NoError(t, s.Close())
	wantAllEOF(t, dialed)
}

func TestConnectionsSurviveTheLossOfHandshakeMessages(t *testing.T) {
	_, link := start(t)
	device.OnlyModel(t, "test/twohosts loses packets on rxe")
	s, client := serve(t, link, ucm.Config{KeepAlive: -1}), open(t, link.Name, ucm.Config{KeepAlive: -1})
	require.NoError(t, model.SetLoss(0.2, 1))
	_, accepted := s.connectMany(t, client, 50, 50)
	assert.Equal(t, map[cr.State]int{cr.StateConnected: 50}, s.Stats().Handshakes.Records)
	require.NoError(t, client.Close())
	wantAllEOF(t, accepted)
	assert.NotZero(t, client.Stats().HandshakeMessagesRepeated)
}
