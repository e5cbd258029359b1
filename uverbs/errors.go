package uverbs

import (
	"errors"
	"fmt"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
)

// ErrUnavailable means that this process cannot use RDMA, for any of the reasons
// below or because of its platform. Every package's Open gives it, and the error's
// text has the reason. A wrong name on a host that has devices does not match it.
var ErrUnavailable = sys.ErrUnavailable

// Errors for a machine without a usable device. Each is wrapped with its
// remedy. A node that this user may not open gives [io/fs.ErrPermission], and a
// driver that has no provider gives [errors.ErrUnsupported].
var (
	// ErrNotLoaded means that the kernel's RDMA modules are not loaded.
	ErrNotLoaded = errors.New("the kernel's RDMA support is not loaded")
	// ErrNoDevice means that the kernel has no device, or none of that name.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrNoNode means that a device has no node in /dev/infiniband.
	ErrNoNode = errors.New("device node is missing")
)

var (
	// ErrQueueFull means that a post found too little room, and posted nothing.
	ErrQueueFull = provider.ErrFull
	// ErrNoGID means that a GID table has no entry, or no suitable one.
	ErrNoGID = errors.New("no usable GID")
	// ErrPortDown means that a port has lost its link.
	ErrPortDown = errors.New("port is down")
)

// failure says what was tried and on which device, and adds the remedy for an
// errno that means the same for every command.
func failure(device, action string, err error) error {
	var remedy string
	switch {
	case errors.Is(err, sys.EAGAIN):
		if limit := sys.FullCgroup(device); limit != "" {
			remedy = " (the rdma cgroup's limit is reached; raise " + limit + ")"
		} else {
			remedy = " (this process can see no rdma cgroup that has reached its rdma.max; " +
				"the limit is one outside its container, or the device's own)"
		}
	case errors.Is(err, sys.EMFILE):
		remedy = " (raise the limit with ulimit -n)"
	}
	return fmt.Errorf("uverbs: %s on %s: %w%s", action, device, err, remedy)
}

// explainShortage adds the limits that bear on the kernel's bare ENOMEM or ENOSPC for a new object.
func (d *Device) explainShortage(err error, kind abi.Object) error {
	if err != sys.ENOMEM && err != sys.ENOSPC {
		return err
	}
	most := map[abi.Object]int{
		abi.ObjectPD: d.attr.MaxPD, abi.ObjectMR: d.attr.MaxMR, abi.ObjectMW: d.attr.MaxMW, abi.ObjectCQ: d.attr.MaxCQ,
		abi.ObjectQP: d.attr.MaxQP, abi.ObjectSRQ: d.attr.MaxSRQ, abi.ObjectAH: d.attr.MaxAH,
	}[kind]
	d.registry.mu.Lock()
	defer d.registry.mu.Unlock()
	return fmt.Errorf("%w (the device takes %d %vs for all processes together, and this Device has %d open)",
		err, most, kind, d.registry.counts[kind])
}

// invalid describes an argument that was refused before it reached the kernel.
func invalid(format string, args ...any) error { return sys.Invalid(format, args...) }

// checkRange refuses a number outside [low, high].
func checkRange(what string, n, low, high int) error {
	if n < low || n > high {
		return invalid("%s %d is outside %d to %d", what, n, low, high)
	}
	return nil
}
