package route

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

// Stranded reports whether a send from the entry at index would fail in this host:
// the entry has gone, or its interface is set down and so has no routes. One
// without a carrier keeps them. The interface must be in this network namespace.
func (p *Picker) Stranded(index int) bool {
	entry, err := p.Device.GID(p.Port, index)
	if err != nil {
		return errors.Is(err, uverbs.ErrNoGID)
	}
	return isSetDown(entry.Ifindex)
}

// isSetDown says no where it cannot tell. Unlike a query of the port, it does not
// wait for the RTNL lock.
func isSetDown(ifindex int) bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(fd) }()
	var request unix.Ifreq
	request.SetUint32(uint32(ifindex))
	return unix.IoctlIfreq(fd, unix.SIOCGIFNAME, &request) == nil &&
		unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, &request) == nil && request.Uint16()&unix.IFF_UP == 0
}
