// Package connectx is a strict software model of a ConnectX (mlx5) device and
// of the kernel's ib_uverbs and mlx5_ib above it. It is a test fixture, and
// docs/model.md describes it.
//
// It is written from the kernel's source and libmlx5's, and shares no code with
// the library, so that it can show the library wrong.
package connectx

import (
	"flag"
	"fmt"
	"strings"
)

// A LinkLayer is the kind of a device's ports.
type LinkLayer string

const (
	RoCE       LinkLayer = "roce"
	InfiniBand LinkLayer = "ib"
)

// Config chooses the devices and the kernel that the model imitates.
type Config struct {
	// Devices are named mlx5_0, mlx5_1 and so on. There are at most four. The
	// default is a RoCE device and an InfiniBand one.
	Devices []LinkLayer

	TwoPorts         bool // each device has two ports
	VirtualFunction  bool // devices have a virtual function's part id, and InfiniBand needs a GRH
	ZeroGUIDs        bool // all devices have the node GUID 0, as virtual functions often do
	RoCEv1Only       bool // GID tables have no RoCE v2 entries
	CQEVersion0      bool // completions name a QP by its number
	NoWriteCombining bool // there is no BlueFlame
	StaticUARs       bool // the kernel has no UAR methods
	NoIoctl          bool // the kernel has only the write route, and so static UARs
	Removable        bool // event files give EIO after a removal, which slows all reads of 8 and 16 bytes
	NoMemlock        bool // RLIMIT_MEMLOCK is not enforced
	Verbose          bool // commands and dropped messages are logged
}

// Flags defines the flags of `connectx run`, which set c.
func (c *Config) Flags(flags *flag.FlagSet) {
	flags.Func("devices", "the `list` of devices, each roce or ib (default roce,ib)", func(list string) error {
		c.Devices = nil
		for name := range strings.SplitSeq(list, ",") {
			c.Devices = append(c.Devices, LinkLayer(name))
		}
		return c.check()
	})
	flags.BoolVar(&c.TwoPorts, "two-ports", false, "give each device two ports")
	flags.BoolVar(&c.VirtualFunction, "vf", false, "imitate virtual functions")
	flags.BoolVar(&c.ZeroGUIDs, "zero-guids", false, "give all devices the node GUID 0")
	flags.BoolVar(&c.RoCEv1Only, "roce-v1", false, "offer only RoCE v1")
	flags.BoolVar(&c.CQEVersion0, "cqe-v0", false, "offer only CQE version 0")
	flags.BoolVar(&c.NoWriteCombining, "no-wc", false, "offer no write combining, and so no BlueFlame")
	flags.BoolVar(&c.StaticUARs, "static-uars", false, "imitate a kernel without dynamic UARs")
	flags.BoolVar(&c.NoIoctl, "no-ioctl", false, "imitate a kernel without the RDMA ioctl")
	flags.BoolVar(&c.Removable, "removable", false, "make event files give EIO after a removal")
	flags.BoolVar(&c.NoMemlock, "no-memlock", false, "do not enforce RLIMIT_MEMLOCK")
	flags.BoolVar(&c.Verbose, "v", false, "log commands and dropped messages")
}

func (c *Config) check() error {
	if len(c.Devices) > len(nodeSources) {
		return fmt.Errorf("%d devices are more than the model's %d", len(c.Devices), len(nodeSources))
	}
	for _, layer := range c.Devices {
		if layer != RoCE && layer != InfiniBand {
			return fmt.Errorf("a device is %s or %s, not %q", RoCE, InfiniBand, layer)
		}
	}
	return nil
}

func (c *Config) dynamicUARs() bool { return !c.StaticUARs && !c.NoIoctl }
