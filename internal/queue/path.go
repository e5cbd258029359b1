package queue

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
)

// roceOverhead is what a packet of RoCE v2 over IPv4 adds to its payload, at least:
// the IP, UDP and base transport headers and the checksum.
const roceOverhead = 20 + 8 + 12 + 4

// Path is a way over RoCE v2 on which a device could not send, or got no answer.
type Path struct {
	From, To netip.Addr
	// Ifindex is From's interface, and Payload the most bytes in one packet.
	Ifindex, Payload int
	Quirks           provider.Quirks
	// HasWorked says that the QP has sent before.
	HasWorked bool
}

// Fault returns what the host's network shows to be wrong with the path, after a
// colon, or "". It sends nothing, and must be called without the lock.
func (p Path) Fault() string {
	udp := func(ip netip.Addr, port uint16) *net.UDPAddr {
		return net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip.WithZone(strconv.Itoa(p.Ifindex)), port))
	}
	conn, err := net.DialUDP("udp", udp(p.From, 0), udp(p.To, 4791))
	switch {
	case errors.Is(err, sys.ENETUNREACH), errors.Is(err, sys.EHOSTUNREACH):
		return ": the host has no route for that"
	case err != nil: // as for an address of another namespace, whose interfaces are not ours
		return ""
	}
	_ = conn.Close()
	link, err := net.InterfaceByIndex(p.Ifindex)
	if err == nil && p.Payload+roceOverhead > link.MTU {
		return fmt.Sprintf(": %s has an MTU of %d, which is too small for packets with %d bytes of payload", link.Name, link.MTU, p.Payload)
	}
	if hop := sys.NextHop(p.From, p.To, p.Ifindex); sys.NeighborIsSilent(hop, p.Ifindex) {
		return fmt.Sprintf(": the neighbour %v does not answer", hop)
	}
	if p.Quirks.Has(provider.InitialNamespaceOnly) && !p.HasWorked && !sys.InInitialNetwork() {
		return ": this process has a route, but the device uses those of the initial network namespace, so it has " +
			"no route from an interface that is in a container's network namespace and not in the host's"
	}
	return ""
}
