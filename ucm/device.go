package ucm

import (
	"cmp"
	"context"
	"fmt"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/uverbs"
)

// openFor is m.OpenFor for either form of address.
func openFor(ctx context.Context, m *cm.Manager, address string, cfg cm.Config) (manager.Adapter, error) {
	if !isLiteral(address) {
		return m.OpenFor(ctx, address, cfg)
	}
	to, name, err := parseLiteral(address)
	if err != nil {
		return nil, fmt.Errorf("%s: open for %s: %w", m.Name, address, err)
	}
	ip := to.gid.Addr()
	if to.lid != 0 && !ip.Is4() && name == "" {
		if device, port := findSubnet(to.gid, cfg); device != "" {
			cfg.Port = port
			return m.Open(device, cfg)
		}
	}
	if ip.Is6() && ip.IsLinkLocalUnicast() {
		return m.Open("", cfg) // every interface has a route to it
	}
	return m.OpenFor(ctx, cmp.Or(name, to.AddrPort().String()), cfg)
}

// findSubnet returns the first active InfiniBand port whose subnet prefix is that of
// gid, if that is not zero. No IP route says where a LID is.
func findSubnet(gid uverbs.GID, cfg cm.Config) (device string, port int) {
	infos, _ := uverbs.Devices() // the caller's Open reports why there are none
	for _, info := range infos {
		if info.Err != nil {
			continue
		}
		dev, err := uverbs.Open(info.Name, &uverbs.Config{CommandRoute: cfg.CommandRoute})
		if err != nil {
			continue
		}
		defer dev.Close()
		for port := 1; port <= dev.Attr().Ports; port++ {
			attr, portErr := dev.Port(port)
			own, gidErr := dev.GID(port, 0)
			if portErr == nil && gidErr == nil && attr.LinkLayer == uverbs.InfiniBand && attr.State == uverbs.PortActive &&
				cmp.Or(cfg.Port, port) == port && (gid == uverbs.GID{} || [8]byte(gid[:]) == [8]byte(own.GID[:])) {
				return info.Name, port
			}
		}
	}
	return "", 0
}
