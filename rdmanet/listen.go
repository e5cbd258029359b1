package rdmanet

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/rc"
)

// ListenConfig holds a listener's options. Its zero value works.
type ListenConfig struct {
	_ [0]func()
	// These are as in [Dialer].
	KeepAlive               time.Duration
	ReadBuffer, WriteBuffer int
	TrafficClass            uint8
	Logger                  *slog.Logger
}

// Listen is [ListenConfig.Listen] with the defaults.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Listen is [net.Listen] that also accepts connections over RDMA, on every usable
// device. It needs none: a device is looked for when a dialer asks. If the UDP port
// is taken, it logs a warning and serves TCP alone.
//
// A network other than "tcp", "tcp4" and "tcp6" is left to package net. ctx bounds
// only the call.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	plain := &net.ListenConfig{KeepAlive: lc.KeepAlive}
	if !isTCP(network) {
		return plain.Listen(ctx, network, address)
	}
	cfg, err := streamConfig(lc.ReadBuffer, lc.WriteBuffer, lc.TrafficClass)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	l := &listener{
		network: network, cfg: cfg, options: options{lc.Logger, lc.KeepAlive}, key: newTicketKey(),
		accepted: make(chan accepted), closed: make(chan struct{}), offers: map[*port]*offer{},
	}
	if err := l.bind(ctx, plain, address); err != nil {
		return nil, err
	}
	l.forwarders.Go(l.forwardTCP)
	if l.lookups != nil {
		l.answering.Go(func() { l.lookups.Serve(l.answer, func() {}) })
	}
	return l, nil
}

// listener merges the connections of a TCP listener with those of its offers.
type listener struct {
	net.Listener
	options
	lookups *lookup.Server // nil if it serves TCP alone
	network string
	cfg     *rc.StreamConfig
	key     ticketKey

	accepted              chan accepted
	closed                chan struct{}
	closeOnce             sync.Once
	answering, forwarders sync.WaitGroup

	mu     sync.Mutex
	offers map[*port]*offer

	lastRefusal string // used by answer alone
}

type accepted struct {
	conn net.Conn
	err  error
}

// portTries is how many ports the kernel may choose that are free for TCP and not for UDP.
const portTries = 16

// bind takes the TCP port, and the UDP port if it can.
func (l *listener) bind(ctx context.Context, plain *net.ListenConfig, address string) (err error) {
	_, service, _ := net.SplitHostPort(address) // Listen reports a bad address
	for try := 1; ; try++ {
		l.Listener, err = plain.Listen(ctx, l.network, address)
		if err != nil || sys.CheckPlatform() != nil {
			return err
		}
		l.lookups, err = lookup.ListenOn(strings.Replace(l.network, "tcp", "udp", 1), addrPort(l.Addr()))
		if err == nil {
			return nil
		}
		if strings.Trim(service, "0") != "" || !errors.Is(err, sys.EADDRINUSE) || try == portTries {
			l.logger().Warn("serving TCP alone", "address", l.Addr().String(), "err", err)
			return nil
		}
		_ = l.Listener.Close()
	}
}

// forwardTCP passes errors on too, so that Accept's caller decides when to try again.
func (l *listener) forwardTCP() {
	for l.forward(l.Listener.Accept()) {
	}
}

// forward waits for Accept. If the listener closes first, it closes c and returns false.
func (l *listener) forward(c net.Conn, err error) bool {
	select {
	case l.accepted <- accepted{c, err}:
		return true
	case <-l.closed:
		if err == nil {
			_ = c.Close() // nothing was written to it
		}
		return false
	}
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case a := <-l.accepted:
		if a.err == nil {
			count(func(s *Stats) { s.transportOf(a.conn).Accepted++ })
		}
		return a.conn, a.err
	case <-l.closed:
		return nil, &net.OpError{Op: "accept", Net: l.network, Addr: l.Addr(), Err: net.ErrClosed}
	}
}

// answer answers a look-up that came to local.
func (l *listener) answer(q lookup.Question, local netip.Addr) (a lookup.Answer, err error) {
	o, err := l.offerAt(local)
	if err == nil {
		a, err = o.answer(q, local)
	}
	if err != nil {
		count(func(s *Stats) { s.Refusals++ })
		if text := err.Error(); text != l.lastRefusal {
			l.lastRefusal = text
			l.logger().Info("refusing RDMA", "peer", q.From.String(), "err", err)
		}
		return a, err
	}
	l.lastRefusal, a.Ticket = "", l.key.issue(local, q.From)
	return a, nil
}

// Close leaves the connections that Accept has returned open. The TCP port closes
// first, so that no dialer takes the listener for a plain one.
func (l *listener) Close() error {
	err := l.Listener.Close()
	l.closeOnce.Do(func() {
		close(l.closed)
		if l.lookups != nil {
			_ = l.lookups.Close() // it is open, and holds no data
		}
		l.answering.Wait()
		l.mu.Lock()
		offers := l.offers
		l.offers = nil
		l.mu.Unlock()
		for _, o := range offers {
			o.close()
		}
		l.forwarders.Wait()
	})
	return err
}
