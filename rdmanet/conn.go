package rdmanet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/stream"
	"github.com/purerdma/purerdma/rc"
)

// IsRDMA reports whether c is a connection of this package that runs over RDMA. It
// looks inside a *tls.Conn, and any other wrapper that has its NetConn method.
func IsRDMA(c net.Conn) bool {
	for {
		wrapper, ok := c.(interface{ NetConn() net.Conn })
		if !ok {
			_, ok = c.(*conn)
			return ok
		}
		c = wrapper.NetConn()
	}
}

// conn is a stream that keeps its port open.
type conn struct {
	*rc.Conn
	port     *port
	released sync.Once
}

// newConn takes one use of p over.
func newConn(c *rc.Conn, p *port) *conn { return &conn{Conn: c, port: p} }

func (c *conn) Close() error {
	defer c.released.Do(c.port.release)
	return c.Conn.Close()
}

// SyscallConn is for the check that a pool makes of an idle connection.
func (c *conn) SyscallConn() (syscall.RawConn, error) { return (*idleCheck)(c), nil }

// idleCheck is a syscall.RawConn on which no byte can be read or written.
type idleCheck conn

var errNoDescriptor = fmt.Errorf("rdmanet: a connection over RDMA has no descriptor to read or write; "+
	"wrap it in struct{ net.Conn } to hide its SyscallConn: %w", errors.ErrUnsupported)

// Read fails unless the connection is idle. Then it shows f an empty socket, which is
// what a pool hopes to find. Package net's sendfile gives EINVAL on that, and copies
// instead. A caller that would wait for bytes there gets an error, and not a false EOF.
func (c *idleCheck) Read(f func(fd uintptr) (done bool)) error {
	if err := c.CheckIdle(); err != nil {
		return err
	}
	var done bool
	raw, _ := c.port.empty.SyscallConn() // it fails only for a nil file
	if raw.Control(func(fd uintptr) { done = f(fd) }) != nil {
		return net.ErrClosed
	}
	if !done {
		return errNoDescriptor
	}
	return nil
}

func (*idleCheck) Write(func(uintptr) bool) error { return errNoDescriptor }
func (*idleCheck) Control(func(uintptr)) error    { return errNoDescriptor }

// renamed is a handshake whose stream has the addresses that TCP would give it.
type renamed struct {
	cm.Handshake
	local, remote netip.AddrPort
}

func (r renamed) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(r.local) }
func (r renamed) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(r.remote) }

// addrPort returns the GID and port of an address of ucm's, or the IP address and
// port of one of TCP's.
func addrPort(a net.Addr) netip.AddrPort {
	ap := a.(interface{ AddrPort() netip.AddrPort }).AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

func withPortOf(ip netip.Addr, a net.Addr) netip.AddrPort {
	return netip.AddrPortFrom(ip, addrPort(a).Port())
}

// streamConfig checks the sizes on every host, so that a wrong one is not taken for
// a lack of RDMA.
func streamConfig(readBuffer, writeBuffer int, trafficClass uint8) (*rc.StreamConfig, error) {
	check := func(name string, size int) error {
		if size == 0 {
			return nil
		}
		return queue.InRange(name, size, stream.MinRing, stream.MaxRing)
	}
	return &rc.StreamConfig{ReadBuffer: readBuffer, WriteBuffer: writeBuffer, TrafficClass: trafficClass},
		errors.Join(check("ReadBuffer", readBuffer), check("WriteBuffer", writeBuffer))
}

func isTCP(network string) bool { return network == "tcp" || network == "tcp4" || network == "tcp6" }
