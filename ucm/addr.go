package ucm

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/uverbs"
)

// Addr is a port on an adapter's handshake QP, and a [net.Addr]. It is a comparable
// value. Listeners, requests and endpoints of this package return it.
type Addr struct {
	gid       uverbs.GID
	port, qpn uint32
	lid       uint16
}

// GID returns a GID of the adapter's port.
func (a Addr) GID() uverbs.GID { return a.gid }

// Port returns the port on the handshake QP. A listener's is also its UDP port,
// and is what uDAPL calls the connection qualifier.
func (a Addr) Port() int { return int(a.port) }

// QPN returns the number of the handshake QP.
func (a Addr) QPN() uint32 { return a.qpn }

// LID returns the InfiniBand LID of the adapter's port, or zero.
func (a Addr) LID() uint16 { return a.lid }

// AddrPort returns the GID as an IP address, with the low 16 bits of the port.
func (a Addr) AddrPort() netip.AddrPort { return netip.AddrPortFrom(a.gid.Addr(), uint16(a.port)) }

// Network returns "rdma-ucm".
func (Addr) Network() string { return "rdma-ucm" }

// String returns the literal form, GID:port/QPN/LID, without a LID of zero.
func (a Addr) String() string {
	s := fmt.Sprintf("%s/%d", net.JoinHostPort(a.gid.String(), strconv.Itoa(a.Port())), a.qpn)
	if a.lid != 0 {
		s += "/" + strconv.Itoa(int(a.lid))
	}
	return s
}

// MarshalText returns the form of [Addr.String]. It never fails.
func (a Addr) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

func isLiteral(address string) bool { return strings.Contains(address, "/") }

// parseLiteral reads GID:port/QPN/LID. If a name stands in the GID's place, it
// returns that with the port, as host:port.
func parseLiteral(address string) (a Addr, name string, err error) {
	bad := func(part string) (Addr, string, error) {
		return Addr{}, "", fmt.Errorf("%s; write GID:port/QPN/LID in decimal, as in 192.0.2.1:7000/34 or [fe80::1]:7000/34/513: %w",
			part, os.ErrInvalid)
	}
	hostPort, rest, _ := strings.Cut(strings.TrimSpace(address), "/")
	qpnText, lidText, hasLID := strings.Cut(rest, "/")
	host, portText, err := net.SplitHostPort(hostPort)
	if err != nil {
		return bad("no GID and port come before the first slash")
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || port == 0 {
		return bad("the port is not between 1 and 65535")
	}
	// QPs 0 and 1 are the subnet's, and the last number stands for multicast.
	qpn, err := strconv.ParseUint(qpnText, 10, 24)
	if err != nil || qpn < 2 || qpn == uverbs.MulticastQPN {
		return bad("the QP number is not between 2 and 16777214")
	}
	lid, err := strconv.ParseUint(lidText, 10, 16)
	if hasLID && (err != nil || lid > dcm.MaxLID) {
		return bad("the LID is not between 0 and 49151")
	}
	a = Addr{port: uint32(port), qpn: uint32(qpn), lid: uint16(lid)}
	ip, err := netip.ParseAddr(host)
	switch {
	case err != nil:
		return a, hostPort, nil
	case ip.IsMulticast():
		return bad("the GID is a multicast one")
	case !ip.IsUnspecified():
		a.gid = ip.As16()
	}
	return a, "", nil
}
