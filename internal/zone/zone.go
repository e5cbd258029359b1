// Package zone finds the interface that an IPv6 zone stands for. Unlike package
// net it needs no dump of every interface, and works where netlink is refused.
package zone

import (
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"
)

// Index returns the index of the interface that zone names or numbers, and zero
// for no zone.
func Index(zone string) (int, error) {
	if zone == "" {
		return 0, nil
	}
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("zone %q: %w", zone, err)
	}
	defer func() { _ = unix.Close(fd) }()
	return IndexBy(fd, zone)
}

// IndexBy is Index for a caller who has a socket to ask through.
func IndexBy(fd int, zone string) (int, error) {
	if zone == "" {
		return 0, nil
	}
	request, err := unix.NewIfreq(zone)
	if err == nil {
		err = unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request)
	}
	if err == nil {
		return int(request.Uint32()), nil
	}
	if index, notNumber := strconv.ParseUint(zone, 10, 31); notNumber == nil {
		return int(index), nil
	}
	return 0, fmt.Errorf("zone %q names no interface of this network namespace: %w", zone, err)
}
