package route

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/purerdma/purerdma/uverbs"
)

// port is what the choice of a device needs to know of one of its ports.
type port struct {
	device string
	number int
	active bool
	gids   []uverbs.GIDEntry
}

// DeviceFor returns the usable device, and its port, that the route to address
// leaves by. If no device has that route's address, as for loopback or a
// management network, it returns the only one that can serve. Where several can,
// it returns the first of them along with an error.
func DeviceFor(ctx context.Context, address string, cfg *uverbs.Config) (name string, number int, err error) {
	addrs, err := ResolveDial(ctx, address)
	if err != nil {
		return "", 0, err
	}
	ports, reasons := survey(cfg)
	if len(ports) == 0 {
		return "", 0, errors.Join(reasons...)
	}
	var sources []netip.Addr
	for _, addr := range addrs {
		if source, routeErr := sourceOf(addr); routeErr == nil {
			sources = append(sources, source)
		} else if err == nil {
			err = routeErr
		}
	}
	if sources != nil {
		var chosen port
		if chosen, err = choosePort(ports, sources, address); err == nil {
			return chosen.device, chosen.number, nil
		}
		name, number = chosen.device, chosen.number
	}
	for _, p := range ports {
		if !p.active {
			reasons = append(reasons, portDown(p.device, p.number))
		}
	}
	return name, number, errors.Join(err, errors.Join(reasons...))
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
		ports = append(ports, port{name, number, attr.State == uverbs.PortActive, gids})
	}
	return ports, nil
}

// choosePort takes the port that has a source as its GID, or else the fittest,
// unless another device has one as fit. Neither list may be empty.
func choosePort(ports []port, sources []netip.Addr, address string) (port, error) {
	for _, source := range sources {
		w := Want{Local: source}
		for _, p := range ports {
			if p.active && slices.ContainsFunc(p.gids, func(e uverbs.GIDEntry) bool { return usable(e) && w.isLocal(e) }) {
				return p, nil
			}
		}
	}
	chosen := slices.MaxFunc(ports, func(a, b port) int { return a.fitness() - b.fitness() })
	var rivals []string
	for _, p := range ports {
		if p.fitness() == chosen.fitness() && !slices.Contains(rivals, p.device) {
			rivals = append(rivals, p.device)
		}
	}
	if len(rivals) > 1 {
		return chosen, fmt.Errorf("the route to %s leaves from %v, on an interface with no usable RDMA device; "+
			"use an address on a device's network, or name one of %s: %w",
			address, sources[0], strings.Join(rivals, ", "), os.ErrInvalid)
	}
	return chosen, nil
}

// fitness grades a port that no route leads to. Every RoCE port has a
// link-local GID, so only another shows that someone has set it up. The GIDs of
// InfiniBand all look link-local.
func (p port) fitness() int {
	if !p.active {
		return 0
	}
	return 1 + score(slices.ContainsFunc(p.gids, func(e uverbs.GIDEntry) bool {
		return usable(e) && (e.Type == uverbs.GIDTypeIB || !e.GID.Addr().IsLinkLocalUnicast())
	}))
}
