package uverbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
)

// DeviceInfo describes a device that the kernel has.
type DeviceInfo struct {
	_ [0]func()
	// Name is the kernel's name, such as "mlx5_0". Where neither netlink nor
	// sysfs can be read it is the node's, such as "uverbs0".
	Name string
	// Driver is the kernel driver, such as "mlx5".
	Driver string
	// Node is the path of the device node, or where it ought to be.
	Node string
	// Err says why this process cannot move data through the device, and what
	// to do about it. It is nil for a usable device.
	Err error
}

// candidate is a device as one of the sources of discovery tells it.
type candidate struct {
	name   string
	node   string // the kernel's name for it; empty if ib_uverbs is not loaded
	number uint64 // the node's device number
	driver abi.DriverID
	index  int // see verbs.Device
}

// Devices lists the RDMA devices by name, usable or not. It asks RDMA netlink,
// else sysfs, else the nodes themselves. Where there is no device at all the
// error wraps [ErrNoDevice] or [ErrNotLoaded], and on a platform other than
// 64-bit little-endian Linux [errors.ErrUnsupported].
func Devices() ([]DeviceInfo, error) {
	found, err := discover()
	if err != nil {
		return nil, err
	}
	infos := make([]DeviceInfo, len(found))
	for i := range found {
		infos[i] = found[i].describe()
	}
	return infos, nil
}

func discover() ([]candidate, error) {
	if err := sys.CheckPlatform(); err != nil {
		return nil, fmt.Errorf("uverbs: %w", err)
	}
	found, netlinkErr := fromNetlink()
	var sysfsErr error
	if netlinkErr != nil {
		found, sysfsErr = fromSysfs()
		for _, err := range []error{netlinkErr, sysfsErr} {
			if errors.Is(err, sys.EMFILE) || errors.Is(err, sys.ENFILE) {
				return nil, failure("this host", "list devices", err)
			}
		}
		if len(found) == 0 {
			found = fromNodes()
		}
	}
	if len(found) == 0 {
		return nil, sys.Unavailable(whyNoDevice(netlinkErr, sysfsErr))
	}
	slices.SortFunc(found, func(a, b candidate) int { return strings.Compare(a.name, b.name) })
	return found, nil
}

func whyNoDevice(netlinkErr, sysfsErr error) error {
	switch {
	case sysfsErr == nil && len(fromNodes()) > 0:
		return fmt.Errorf("uverbs: %w in this network namespace, though %s has nodes: either they are stale, "+
			"or the host keeps its devices to other namespaces; there run `rdma system set netns shared`, or "+
			"`rdma dev set <device> netns <namespace>`", ErrNoDevice, sys.NodeDir)
	case sysfsErr == nil && !sysfsLacksVerbs():
		return fmt.Errorf("uverbs: %w: the kernel has none; %s", ErrNoDevice, verbs.AddSoftDevice)
	case sysfsErr == nil, errors.Is(netlinkErr, sys.EPROTONOSUPPORT):
		return fmt.Errorf("uverbs: %w; run `modprobe ib_uverbs` on the host, and %s", ErrNotLoaded, verbs.LoadSoftDriver)
	}
	return fmt.Errorf("uverbs: %w can be seen: RDMA netlink failed (%w), so did sysfs (%v), and %s "+
		"holds no uverbs node; pass the node in, as with `docker run --device %[4]s`",
		ErrNoDevice, netlinkErr, sysfsErr, sys.NodeDir)
}

// fromNodes is the last resort, for a sandbox with nothing but the nodes.
func fromNodes() (found []candidate) {
	for name, number := range sys.ListNodes() {
		// The first 32 devices have fixed numbers, which identify a renamed node.
		const major, firstMinor, fixed = 231, 192, 32
		if strings.HasPrefix(name, "uverbs") || number-sys.NodeNumber(major, firstMinor) < fixed {
			found = append(found, candidate{name: name, node: name, number: number, index: -1})
		}
	}
	return found
}

// open opens the device's node, and learns the driver if that is still unknown.
func (c *candidate) open() (fd int, path string, err error) {
	if c.node == "" {
		return -1, "", sys.Unavailable(fmt.Errorf("%w for user programs; run `modprobe ib_uverbs` on the host", ErrNotLoaded))
	}
	path = sys.FindNode(c.node, c.number)
	fd, err = sys.OpenNode(path, c.number)
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w: %w", ErrNoNode, err)
	}
	if err != nil && !errors.Is(err, sys.EMFILE) && !errors.Is(err, sys.ENFILE) {
		err = sys.Unavailable(err)
	}
	if err == nil && c.driver == abi.DriverUnknown {
		c.driver = abi.ProbeDriver(fd)
	}
	return fd, path, err
}

func (c *candidate) describe() DeviceInfo {
	fd, path, err := c.open()
	if err == nil {
		_ = sys.Close(fd)
	}
	_, unsupported := verbs.ProviderFor(c.driver)
	if unsupported != nil && (err == nil || c.driver != abi.DriverUnknown) {
		err = sys.Unavailable(unsupported) // it comes first: access to the node would not help
	}
	if err != nil {
		err = failure(c.name, "open", err)
	}
	return DeviceInfo{Name: c.name, Driver: c.driver.String(), Node: path, Err: err}
}

// choose finds the named device, or the only usable one.
func choose(name string) (*candidate, error) {
	found, err := discover()
	if err != nil {
		return nil, err
	}
	var names []string
	for i := range found {
		if found[i].name == name {
			return &found[i], nil
		}
		names = append(names, found[i].name)
	}
	if name != "" && found[0].name == found[0].node {
		return nil, fmt.Errorf("uverbs: %w named %q; without RDMA netlink or /sys a device goes by its node's name: %s",
			ErrNoDevice, name, strings.Join(names, ", "))
	}
	if name != "" {
		return nil, fmt.Errorf("uverbs: %w named %q; there is: %s", ErrNoDevice, name, strings.Join(names, ", "))
	}
	var usable []string
	var reasons []error
	var chosen *candidate
	for i := range found {
		if info := found[i].describe(); info.Err != nil {
			reasons = append(reasons, info.Err)
		} else {
			chosen, usable = &found[i], append(usable, info.Name)
		}
	}
	switch len(usable) {
	case 0:
		return nil, errors.Join(reasons...)
	case 1:
		return chosen, nil
	}
	return nil, fmt.Errorf("uverbs: several devices are usable; name one of %s: %w", strings.Join(usable, ", "), os.ErrInvalid)
}
