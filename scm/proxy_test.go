package scm_test

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

type counter struct{ atomic.Int64 }

func (c *counter) Write(p []byte) (int, error) {
	c.Add(int64(len(p)))
	return len(p), nil
}

// behindProxy returns h at the address of a proxy for one connection, and counts what that carries.
func behindProxy(t *testing.T, h host) (_ host, toListener, toDialer *counter) {
	l, err := net.Listen("tcp", cmtest.AnyPort(h.link.Addr))
	require.NoError(t, err)
	back, err := net.Dial("tcp", h.address)
	require.NoError(t, err)
	toListener, toDialer = new(counter), new(counter)
	carry := func(to, from net.Conn, count *counter) {
		defer to.Close()
		_, _ = io.Copy(io.MultiWriter(to, count), struct{ io.Reader }{from})
	}
	var workers sync.WaitGroup
	workers.Go(func() {
		if front, err := l.Accept(); err == nil {
			workers.Go(func() { carry(front, back, toDialer) })
			carry(back, front, toListener)
		}
	})
	t.Cleanup(func() {
		_, _ = l.Close(), back.Close()
		workers.Wait()
	})
	h.address = l.Addr().String()
	return h, toListener, toDialer
}

func TestAProxySeesTrafficBothWaysAndPassesACrashOn(t *testing.T) {
	device.CheckLeaks(t)
	h, toListener, toDialer := behindProxy(t, newHost(t, scm.Config{KeepAlive: 3 * time.Second}))
	dialer, accepted := h.connect(t, h.Adapter, nil, nil)
	cmtest.Eventually(t, "two heartbeats have gone each way", func() bool {
		return toListener.Load() >= headerSize+confirmationSize+2 && toDialer.Load() >= headerSize+2
	})
	require.NoError(t, dialer.Send(h.ctx, []byte("still here")))
	wantMessage(t, accepted, "still here")
	require.NoError(t, dialer.Flush(h.ctx))
	dialer.Abort(nil)
	require.ErrorIs(t, errOf(accepted.Recv(h.ctx, nil)), rc.ErrPeerLost)
}
