package route

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/purerdma/purerdma/uverbs"
)

// DeviceFor returns the usable device, and its port, that the route to address
// leaves by. If no device has that route's address, as for loopback or a
// management network, the only usable device serves, and the port is zero.
func DeviceFor(ctx context.Context, address string, cfg *uverbs.Config) (name string, port int, err error) {
	addrs, err := ResolveDial(ctx, address)
	if err != nil {
		return "", 0, err
	}
	devices, err := uverbs.Devices()
	if err != nil {
		return "", 0, err
	}
	var usable []string
	var reasons []error
	for _, d := range devices {
		if d.Err == nil {
			usable = append(usable, d.Name)
		} else {
			reasons = append(reasons, d.Err)
		}
	}
	if len(usable) == 0 {
		return "", 0, errors.Join(reasons...)
	}
	var sources []string
	var routeErr error
	for _, addr := range addrs {
		source, err := Source(addr)
		if err != nil {
			routeErr = err
			continue
		}
		sources = append(sources, source.String())
		for _, name := range usable {
			switch port, err := portWith(name, source, cfg); {
			case err != nil:
				reasons = append(reasons, err)
			case port != 0:
				return name, port, nil
			}
		}
	}
	switch {
	case sources == nil:
		return "", 0, routeErr
	case len(usable) == 1:
		return usable[0], 0, nil
	}
	return "", 0, errors.Join(append([]error{fmt.Errorf("the route to %s leaves from %s, on an interface with no "+
		"usable RDMA device; name one of %s: %w", address, strings.Join(sources, " or "), strings.Join(usable, ", "),
		os.ErrInvalid)}, reasons...)...)
}

// portWith returns the device's port that has source as a GID, or zero.
func portWith(name string, source netip.Addr, cfg *uverbs.Config) (int, error) {
	dev, err := uverbs.Open(name, cfg)
	if err != nil {
		return 0, err
	}
	defer dev.Close()
	for port := 1; port <= dev.Attr().Ports; port++ {
		entries, err := dev.GIDs(port)
		if err != nil {
			return 0, err
		}
		for _, e := range entries {
			if e.GID == source.As16() && (source.Zone() == "" || zoneIndex(source.Zone()) == e.Ifindex) {
				return port, nil
			}
		}
	}
	return 0, nil
}

func zoneIndex(zone string) int {
	if link, err := net.InterfaceByName(zone); err == nil {
		return link.Index
	}
	index, _ := strconv.Atoi(zone) // zero matches no interface
	return index
}
