package route

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// port is what the choice of a device needs to know of one of its ports.
type port struct {
	device string
	number int
	state  uverbs.PortState
	table  []candidate
}

// has reports whether an address of this host belongs to the port.
func (p port) has(ip netip.Addr, ipoib func() []ipoibLink) bool {
	return slices.ContainsFunc(p.table, func(c candidate) bool {
		if c.Type == uverbs.GIDTypeIB {
			return slices.Contains(ipoibAddresses(ipoib(), c.GID), ip.WithZone(""))
		}
		return Want{Local: ip}.isLocal(c.GIDEntry)
	})
}

// DeviceFor returns the usable device, and its port, that the route to address
// leaves by. If no device has that route's address, it returns the one with the best
// route of its own, as a rule on its source address or a VRF gives it. For loopback or
// a management network, that leaves the only one that can serve. Where several can, it
// returns the first of them along with an error.
func DeviceFor(ctx context.Context, address string, cfg *uverbs.Config) (name string, number int, err error) {
	addrs, err := ResolveDial(ctx, address)
	if err != nil {
		return "", 0, err
	}
	ports, reasons := survey(cfg)
	if len(ports) == 0 {
		return "", 0, errors.Join(reasons...)
	}
	chosen, err := choosePort(ports, addrs, sourceOf, new(kernel), sync.OnceValue(ipoibLinks))
	if err == nil {
		return chosen.device, chosen.number, nil
	}
	for _, p := range ports {
		if p.state != uverbs.PortActive {
			reasons = append(reasons, portDown(p.device, p.number, p.state))
		}
	}
	return chosen.device, chosen.number, errors.Join(err, errors.Join(reasons...))
}

// survey returns the ports of the usable devices, and why each other one is not.
func survey(cfg *uverbs.Config) (ports []port, reasons []error) {
	devices, err := uverbs.Devices()
	if err != nil {
		return nil, []error{err}
	}
	for _, d := range devices {
		var found []port
		if err = d.Err; err == nil {
			found, err = portsOf(d.Name, cfg)
		}
		if ports = append(ports, found...); err != nil {
			reasons = append(reasons, err)
		}
	}
	return ports, reasons
}

func portsOf(name string, cfg *uverbs.Config) ([]port, error) {
	dev, err := uverbs.Open(name, cfg)
	if err != nil {
		return nil, err
	}
	defer dev.Close()
	var ports []port
	for number := 1; number <= dev.Attr().Ports; number++ {
		attr, err := dev.Port(number)
		if err != nil {
			return nil, err
		}
		gids, err := dev.GIDs(number)
		if err != nil {
			return nil, err
		}
		ports = append(ports, port{name, number, attr.State, candidates(verbs.DeviceOf(dev), number, gids)})
	}
	return ports, nil
}

// choosePort takes the port that has the source of a route to one of addrs, or else the
// fittest, unless another device has one as fit. Neither list may be empty.
func choosePort(ports []port, addrs []netip.AddrPort, sourceOf func(netip.AddrPort) (netip.Addr, error), n network, ipoib func() []ipoibLink) (port, error) {
	var first netip.Addr
	var routeErr error
	for _, addr := range addrs {
		source, err := sourceOf(addr)
		if i := slices.IndexFunc(ports, func(p port) bool { return p.state == uverbs.PortActive && p.has(source, ipoib) }); i >= 0 {
			return ports[i], nil
		}
		first, routeErr = cmp.Or(first, source), cmp.Or(routeErr, err)
	}
	chosen := slices.MaxFunc(ports, func(a, b port) int { return a.fitness(addrs, n) - b.fitness(addrs, n) })
	top := chosen.fitness(addrs, n)
	if !first.IsValid() && top < routed {
		return port{}, routeErr
	}
	var equals []string
	for _, p := range ports {
		if p.fitness(addrs, n) == top && !slices.Contains(equals, p.device) {
			equals = append(equals, p.device)
		}
	}
	switch names := strings.Join(equals, ", "); {
	case len(equals) == 1:
		return chosen, nil
	case top >= routed:
		return chosen, fmt.Errorf("several RDMA devices have a route to %v; name one of %s: %w", addrs[0].Addr(), names, os.ErrInvalid)
	default:
		return chosen, fmt.Errorf("the route to %v leaves from %v, on an interface with no usable RDMA device; "+
			"use an address on a device's network, or name one of %s: %w", addrs[0].Addr(), first, names, os.ErrInvalid)
	}
}

// The grades of fitness. The length of the route's prefix is added to the last.
const (
	inactive = iota
	bare
	addressed
	routed
)

// fitness grades a port that the main route does not leave by. The GIDs of InfiniBand all look link-local.
func (p port) fitness(addrs []netip.AddrPort, n network) int {
	if p.state != uverbs.PortActive {
		return inactive
	}
	grade := bare + score(slices.ContainsFunc(p.table, func(c candidate) bool {
		return c.Type == uverbs.GIDTypeIB || scopeOf(c.GID.Addr()) == routable
	}))
	for _, addr := range addrs {
		if scopeOf(addr.Addr()) != routable {
			continue
		}
		if _, way, _ := best(p.table, Want{Peer: addr.Addr().As16()}, n); way.reach > unknown {
			grade = max(grade, routed+way.bits)
		}
	}
	return grade
}
