package connectx

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	firstMulticastLID = 0xc000
	routeHopLimit     = 64
	neighbourTimeout  = time.Second // of rdma_addr_find_l2_eth_by_grh
)

// A path is where a QP or a datagram sends.
type path struct {
	destination
	mac        [6]byte
	sourcePort uint16 // of UDP, in a RoCE v2 datagram
}

// resolvePath follows rdma_fill_sgid_attr and ib_resolve_eth_dmac.
func (c *call) resolvePath(dest destination) (path, error) {
	p := c.dev.port(dest.Port)
	if p == nil || dest.Global == 0 && p.needsGRH() {
		return path{}, unix.EINVAL
	}
	if dest.Global == 0 {
		return path{destination: destination{LID: dest.LID, Level: dest.Level & 15, PathBits: dest.PathBits, Rate: dest.Rate, Port: dest.Port}}, nil
	}
	source, err := p.gid(uint32(dest.GIDIndex))
	if err != nil {
		return path{}, err
	}
	resolved := path{destination: dest}
	if !p.roce() {
		return resolved, nil
	}
	resolved.LID = 0
	g, to := dest.GID, dest.GID.addr()
	switch {
	case to.IsMulticast():
		resolved.mac = multicastMAC(g)
		return resolved, nil
	case to.Is6() && to.IsLinkLocalUnicast() && source.kind == gidRoCEv1:
		resolved.mac = [6]byte{g[8] ^ 2, g[9], g[10], g[13], g[14], g[15]}
		return resolved, nil
	case to.Is4() != source.gid.addr().Is4():
		return path{}, unix.EINVAL
	}
	resolved.HopLimit = routeHopLimit
	for peer := range c.m.ports(RoCE) {
		if slices.ContainsFunc(peer.addresses, func(a netip.Prefix) bool { return a.Addr() == to }) {
			resolved.mac = peer.mac
			return resolved, nil
		}
	}
	// IPv4 takes any address to be on the link of the interface that it is bound to.
	if to.Is6() && !slices.ContainsFunc(p.addresses, func(a netip.Prefix) bool { return a.Contains(to) }) {
		return path{}, unix.ENETUNREACH
	}
	c.takes = neighbourTimeout
	return path{}, unix.ETIMEDOUT
}

func multicastMAC(g gid) [6]byte {
	if g.addr().Is4() {
		return [6]byte{0x01, 0x00, 0x5e, g[13] & 0x7f, g[14], g[15]}
	}
	return [6]byte{0x33, 0x33, g[12], g[13], g[14], g[15]}
}

// ahRequest is struct ib_uverbs_create_ah.
type ahRequest struct {
	_, _                                   uint64
	PD, _                                  uint32
	GID                                    gid
	FlowLabel                              uint32
	GIDIndex, HopLimit, TrafficClass, _    uint8
	LID                                    uint16
	Level, PathBits, Rate, Global, Port, _ uint8
}

// createAH follows mlx5_ib_create_ah. The device knows nothing of an AH: each WQE holds the address.
func createAH(c *call, req *ahRequest, resp *handleOnly) error {
	p, err := lookup[pd](c, kindPD, req.PD)
	if err != nil {
		return err
	}
	resolved, err := c.resolvePath(destination{GID: req.GID, GIDIndex: req.GIDIndex, Global: req.Global, Port: req.Port})
	if err != nil {
		return err
	}
	if c.dev.layer == RoCE {
		const length = 10
		if c.driverOut.length < length {
			return c.refuse(unix.EINVAL, "no room for the MAC in the driver's response")
		}
		err = c.driverResponse(append(le.AppendUint32(nil, length), resolved.mac[:]...))
		if err != nil {
			return err
		}
	}
	resp.Handle = c.add(new(object), kindAH, nil, &p.object)
	return nil
}
