package rdmanet

import (
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

func TestMain(m *testing.M) {
	device.Main(m, device.TwoHosts(), device.Model(model.Config{Devices: []model.LinkLayer{model.RoCE, model.RoCE, model.InfiniBand}}))
}

var (
	// patient takes TCP only for a reason other than a slow machine.
	patient = &Dialer{FallbackAfter: cmtest.Patience}
	strict  = &Dialer{RequireRDMA: true}
)

// begin checks for leaks, forgets what earlier tests have found, and returns a free
// address on the device.
func begin(t *testing.T) string {
	t.Helper()
	link := device.RequireIsolated(t)
	device.CheckLeaks(t)
	forget()
	count(func(s *Stats) { *s = Stats{} })
	ports.mu.Lock()
	ports.closed = Stats{}
	ports.mu.Unlock()
	t.Cleanup(func() { awaitReleased(t) })
	return cmtest.AnyPort(link.Addr)
}

// forget stands for the time in which verdicts and surveys expire.
func forget() {
	peers.mu.Lock()
	clear(peers.verdicts)
	peers.mu.Unlock()
	usable.forget()
	survey.forget()
}

func (r *recent[T]) forget() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.made = time.Time{}
}

func openDevices() (names []string) {
	open, _ := openPorts()
	for _, p := range open {
		names = append(names, p.key.device)
	}
	return names
}

func awaitReleased(t *testing.T) {
	t.Helper()
	cmtest.Eventually(t, "every device is released", func() bool { return len(openDevices()) == 0 })
}

type (
	listenFunc func(network, address string) (net.Listener, error)
	dialFunc   func(network, address string) (net.Conn, error)
)

func listenWith(t testing.TB, listen listenFunc, address string) net.Listener {
	t.Helper()
	l, err := listen("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func dialWith(t testing.TB, dial dialFunc, address string) net.Conn {
	t.Helper()
	c, err := dial("tcp", address)
	require.NoError(t, err)
	return owned(t, c)
}

// owned closes c with the test, and turns a hang into a failure.
func owned(t testing.TB, c net.Conn) net.Conn {
	t.Cleanup(func() { _ = c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(cmtest.Patience)))
	return c
}

func accept(t *testing.T, l net.Listener) net.Conn {
	t.Helper()
	c, err := l.Accept()
	require.NoError(t, err)
	return owned(t, c)
}

// echo serves l until the test ends, and returns its address.
func echo(t testing.TB, l net.Listener) string {
	var serving sync.WaitGroup
	serving.Go(func() { serveEcho(l, &serving) })
	t.Cleanup(func() { _ = l.Close(); serving.Wait() })
	return l.Addr().String()
}

func serveEcho(l net.Listener, serving *sync.WaitGroup) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		serving.Go(func() {
			defer c.Close()
			// Hiding the methods keeps package net from splicing, whose pipes look like leaks.
			_, _ = io.Copy(struct{ io.Writer }{c}, struct{ io.Reader }{c})
		})
	}
}

func roundTrip(c net.Conn) (string, error) {
	if _, err := io.WriteString(c, "ping"); err != nil {
		return "", err
	}
	got := make([]byte, 4)
	_, err := io.ReadFull(c, got)
	return string(got), err
}

// wantEcho dials an echo server, and checks the transport.
func wantEcho(t *testing.T, d *Dialer, address string, rdma bool) net.Conn {
	t.Helper()
	c := dialWith(t, d.Dial, address)
	got, err := roundTrip(c)
	require.NoError(t, err)
	assert.Equal(t, "ping", got)
	assert.Equal(t, rdma, IsRDMA(c), "whether it is RDMA, with the fall-backs at %+v", ReadStats().Fallbacks)
	return c
}

// at returns l's port on another IP address.
func at(ip netip.Addr, l net.Listener) string {
	return withPortOf(ip, l.Addr()).String()
}

func errOf[T any](_ T, err error) error { return err }
