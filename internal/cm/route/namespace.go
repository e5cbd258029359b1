package route

import (
	"encoding/binary"
	"slices"
	"strconv"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// candidates returns the entries that a port can send from, for a process in this
// network namespace.
func candidates(device *verbs.Device, port int, entries []uverbs.GIDEntry) []candidate {
	table := make([]candidate, len(entries))
	for i, e := range entries {
		table[i] = candidate{GIDEntry: e, owned: Owned(e)}
	}
	if device.Caps.Quirks.Has(provider.InitialNamespaceOnly) && len(table) > 0 && table[0].Index == 0 &&
		!table[0].owned && inOtherNamespace(device, port) {
		return borrowed(table)
	}
	return table
}

// borrowed adapts the table of a software device that lives in another
// namespace. It routes by that one's tables, so it cannot send from an address
// of ours, such as a macvlan's. Those of its own interface, which index 0 is on,
// serve instead.
func borrowed(table []candidate) []candidate {
	base := table[0].Ifindex
	table = slices.DeleteFunc(table, func(c candidate) bool { return c.owned })
	for i := range table {
		table[i].borrowed = table[i].Ifindex == base
	}
	return table
}

// Owned reports whether this network namespace has an entry's address.
func Owned(e uverbs.GIDEntry) bool {
	ip := e.GID.Addr()
	if ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(strconv.Itoa(e.Ifindex))
	}
	return e.Type != uverbs.GIDTypeIB && sys.HasAddress(ip, e.Ifindex)
}

// inOtherNamespace reports whether a port's interface is known to be in another network
// namespace. The kernel names it only to a process in the same one.
func inOtherNamespace(device *verbs.Device, port int) bool {
	if device.Index < 0 {
		return false
	}
	replies, err := sys.AskRDMANetlink(abi.NetlinkGetPort, sys.NetlinkAttrs{
		abi.NetlinkDeviceIndex: binary.NativeEndian.AppendUint32(nil, uint32(device.Index)),
		abi.NetlinkPortIndex:   binary.NativeEndian.AppendUint32(nil, uint32(port)),
	})
	return err == nil && len(replies) > 0 && replies[0].Number(abi.NetlinkInterfaceIndex) == 0
}
