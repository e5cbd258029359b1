package uverbs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
)

const (
	sysfsDevices = "/sys/class/infiniband"
	sysfsNodes   = "/sys/class/infiniband_verbs"
)

func readSysfs(path ...string) (string, error) {
	b, err := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(b)), err
}

func readSysfsNumber(path ...string) (uint64, error) {
	text, err := readSysfs(path...)
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(text, 0, 64)
}

func portDir(device string, port int) string {
	return filepath.Join(sysfsDevices, device, "ports", strconv.Itoa(port))
}

// sysfsLacksVerbs reports whether ib_core is loaded and ib_uverbs is not. That
// is how a host without either looks, once RDMA netlink has made it load the first.
func sysfsLacksVerbs() bool {
	_, coreErr := os.Stat(sysfsDevices)
	_, verbsErr := os.Stat(sysfsNodes)
	return coreErr == nil && errors.Is(verbsErr, os.ErrNotExist)
}

func fromSysfs() ([]candidate, error) {
	devices, err := os.ReadDir(sysfsDevices)
	if err != nil {
		return nil, err
	}
	nodes, _ := os.ReadDir(sysfsNodes) // absent without ib_uverbs
	found := make([]candidate, len(devices))
	for i, device := range devices {
		c := &found[i]
		c.name, c.index = device.Name(), -1
		for _, driver := range verbs.Drivers { // the node tells of other drivers
			if _, err := os.Stat(filepath.Join(sysfsDevices, c.name, driver.SysfsFile)); err == nil {
				c.driver = driver.ID
			}
		}
		for _, node := range nodes {
			if owner, _ := readSysfs(sysfsNodes, node.Name(), "ibdev"); owner != c.name {
				continue
			}
			var major, minor uint32
			text, err := readSysfs(sysfsNodes, node.Name(), "dev")
			if err == nil {
				_, err = fmt.Sscanf(text, "%d:%d", &major, &minor)
			}
			if err != nil {
				return nil, fmt.Errorf("device number of %s: %w", node.Name(), err)
			}
			c.node, c.number = node.Name(), sys.NodeNumber(major, minor)
		}
	}
	return found, nil
}

// sysfsGID reads one entry of a GID table. An empty one gives ErrNoGID.
func sysfsGID(device string, port, index int, layer LinkLayer) (GIDEntry, error) {
	dir, name := portDir(device, port), strconv.Itoa(index)
	text, err := readSysfs(dir, "gids", name)
	if err != nil {
		return GIDEntry{}, err
	}
	addr, err := netip.ParseAddr(text)
	if err != nil {
		return GIDEntry{}, err
	}
	entry := GIDEntry{GID: addr.As16(), Index: index}
	if entry.GID == (GID{}) || layer != Ethernet && entry.isPlaceholder() {
		return GIDEntry{}, ErrNoGID
	}
	if layer != Ethernet {
		return entry, nil
	}
	kind, err := readSysfs(dir, "gid_attrs", "types", name)
	if errors.Is(err, sys.EINVAL) {
		return GIDEntry{}, ErrNoGID // it went between the two reads
	} else if err != nil {
		return GIDEntry{}, err
	}
	entry.Type = GIDTypeRoCEv1
	if kind == "RoCE v2" {
		entry.Type = GIDTypeRoCEv2
	}
	if netdev, err := readSysfs(dir, "gid_attrs", "ndevs", name); err == nil {
		if link, err := net.InterfaceByName(netdev); err == nil {
			entry.Ifindex = link.Index
		}
	}
	return entry, nil
}
