package route

import (
	"errors"
	"net/netip"
	"sync"
)

// Ports is the usable devices' ports as they were at one time. It is for a caller that
// chooses for many peers, since a survey opens every device.
type Ports []port

// Survey returns at least one port, or why there is none.
func Survey() (Ports, error) {
	ports, reasons := survey(nil)
	if len(ports) == 0 {
		return nil, errors.Join(reasons...)
	}
	return ports, nil
}

// For is [DeviceFor] for an IP address. Where several ports can serve, it takes the first.
func (p Ports) For(ip netip.Addr) (name string, number int, err error) {
	chosen, err := choosePort(p, []netip.AddrPort{netip.AddrPortFrom(ip, 1)}, sourceOf, new(kernel), sync.OnceValue(ipoibLinks))
	if chosen.device == "" {
		return "", 0, err
	}
	return chosen.device, chosen.number, nil
}
