package softroce

import (
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A Device is an rxe device with its first GID of each kind.
type Device struct {
	Name, Netdev           string
	Addr, Addr6, LinkLocal netip.Addr
}

// Describe reads a device from sysfs.
func Describe(name string) Device {
	device := Device{Name: name, Netdev: attribute(sysfs(name, "parent"))}
	for _, gid := range gids(name) {
		slot := &device.Addr6
		switch {
		case gid.Is4():
			slot = &device.Addr
		case gid.IsLinkLocalUnicast():
			slot, gid = &device.LinkLocal, gid.WithZone(device.Netdev)
		}
		if !slot.IsValid() {
			*slot = gid
		}
	}
	return device
}

// Find returns the first rxe device that is active, has an IPv4 GID and may be opened.
func Find() (Device, bool) {
	nodes, _ := filepath.Glob("/sys/class/infiniband_verbs/uverbs*")
	for _, node := range nodes {
		device := Describe(attribute(filepath.Join(node, "ibdev")))
		// Only rxe has the attribute that Netdev comes from.
		if device.Netdev != "" && device.Addr.IsValid() && active(device.Name) &&
			unix.Access("/dev/infiniband/"+filepath.Base(node), unix.R_OK|unix.W_OK) == nil {
			return device, true
		}
	}
	return Device{}, false
}

func active(name string) bool {
	return strings.HasSuffix(attribute(sysfs(name, "ports/1/state")), ": ACTIVE")
}

// gids reads the GID table up to its first long gap. The kernel fills the lowest free entry, and
// reading all 1,024 is slow.
func gids(name string) []netip.Addr {
	const longGap = 8
	var found []netip.Addr
	for index, gap := 0, 0; gap < longGap; index++ {
		gid, err := netip.ParseAddr(attribute(sysfs(name, "ports/1/gids", strconv.Itoa(index))))
		if err != nil || gid.IsUnspecified() {
			gap++
			continue
		}
		found, gap = append(found, gid.Unmap()), 0
	}
	return found
}

func sysfs(elem ...string) string {
	return filepath.Join(append([]string{"/sys/class/infiniband"}, elem...)...)
}

// attribute returns "" for one that cannot be read.
func attribute(path string) string {
	data, _ := os.ReadFile(path)
	return strings.TrimSpace(string(data))
}
