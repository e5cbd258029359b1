package route

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/purerdma/purerdma/uverbs"
)

// ipoibLink is an IPoIB interface. Its hardware address is four bytes of flags and QPN, and
// then its port's GID, which is how the kernel's rdma_cm also finds the port.
type ipoibLink struct {
	hardware net.HardwareAddr
	addrs    []netip.Addr
}

const ipoibAddressSize = 20

// ipoibLinks returns this namespace's IPoIB interfaces. One that cannot be read is left out.
func ipoibLinks() (found []ipoibLink) {
	links, _ := net.Interfaces()
	for _, link := range links {
		text, _ := os.ReadFile("/sys/class/net/" + link.Name + "/address")
		hardware, _ := net.ParseMAC(strings.TrimSpace(string(text)))
		if len(hardware) != ipoibAddressSize {
			continue
		}
		ipoib := ipoibLink{hardware: hardware}
		addrs, _ := link.Addrs()
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
				ipoib.addrs = append(ipoib.addrs, prefix.Addr())
			}
		}
		found = append(found, ipoib)
	}
	return found
}

// ipoibAddresses returns the addresses on the port with that GID, its partitions included. It
// compares the GUID alone, since the subnet manager may have changed the prefix.
func ipoibAddresses(links []ipoibLink, gid uverbs.GID) (addrs []netip.Addr) {
	for _, link := range links {
		if bytes.HasSuffix(link.hardware, gid[8:]) {
			addrs = append(addrs, link.addrs...)
		}
	}
	return addrs
}

// IPoIBAddress returns a routable address of one of the IPoIB interfaces on the InfiniBand port with that GID.
func (p *Picker) IPoIBAddress(gid uverbs.GID) (netip.Addr, error) {
	addrs := ipoibAddresses(ipoibLinks(), gid)
	if i := slices.IndexFunc(addrs, netip.Addr.IsGlobalUnicast); i >= 0 {
		return addrs[i], nil
	}
	return netip.Addr{}, fmt.Errorf("port %d of %s has no IPoIB interface with an address: %w", p.Port, p.Device.Name(), errors.ErrUnsupported)
}
