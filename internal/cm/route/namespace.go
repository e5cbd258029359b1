package route

import (
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// candidates returns the entries that a device with these quirks can send from, for
// a process in this network namespace.
func candidates(quirks provider.Quirks, entries []uverbs.GIDEntry) []candidate {
	table := make([]candidate, len(entries))
	for i, e := range entries {
		table[i] = candidate{e, Owned(e)}
	}
	// Index 0 is made from the MAC address of the device's own interface.
	if quirks.Has(provider.InitialNamespaceOnly) && len(table) > 0 && table[0].Index == 0 && !table[0].owned && !hasInterfaceOf(table[0].GIDEntry) {
		return borrowed(table)
	}
	return table
}

// borrowed adapts the table of a software device that lives in another
// namespace. It routes by that one's tables, so it cannot send from an address
// of ours, such as a macvlan's, and those of its own interface serve instead.
func borrowed(table []candidate) []candidate {
	base := table[0].Ifindex
	table = slices.DeleteFunc(table, func(c candidate) bool { return c.owned })
	for i := range table {
		table[i].owned = table[i].Ifindex == base
	}
	return table
}

// Owned reports whether this network namespace has an entry's address.
//
// It connects a UDP socket from the address to itself, which sends nothing and
// works where netlink is refused. Binding alone succeeds for any IPv4 address
// under ip_nonlocal_bind, and in a namespace that has none.
func Owned(e uverbs.GIDEntry) bool {
	ip := e.GID.Addr()
	if ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(strconv.Itoa(e.Ifindex))
	}
	_, err := sys.RouteSource(ip, netip.AddrPortFrom(ip, 0))
	return err == nil
}

// hasInterfaceOf reports whether this namespace has the interface whose MAC
// address a default GID is made from. Where it cannot tell, it says yes.
func hasInterfaceOf(e uverbs.GIDEntry) bool {
	links, err := net.Interfaces()
	mac := net.HardwareAddr{e.GID[8] ^ 2, e.GID[9], e.GID[10], e.GID[13], e.GID[14], e.GID[15]}
	return err != nil || slices.ContainsFunc(links, func(l net.Interface) bool {
		return l.Index == e.Ifindex && slices.Equal(l.HardwareAddr, mac)
	})
}
