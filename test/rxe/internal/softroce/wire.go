package softroce

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const rocePort = 4791

// A WireEnd is the wanted state of one guest's end of the wire between two.
type WireEnd struct {
	Host      int // 1 or 2, the last part of the addresses
	MTU       int
	Loss      float64 // the fraction of outgoing packets to drop
	Delay     time.Duration
	BlockRoCE bool
	Cut       bool
	Down      bool
}

// Spec describes the device at this end.
func (w WireEnd) Spec() Spec {
	return Spec{
		Name:   "rxewire",
		Netdev: "eth0",
		MTU:    w.MTU,
		Addrs: []netip.Prefix{
			netip.MustParsePrefix(fmt.Sprintf("10.72.0.%d/24", w.Host)),
			netip.MustParsePrefix(fmt.Sprintf("fd72::%d/64", w.Host)),
		},
	}
}

// Apply puts this end into state w from state old, which is zero at first. It leaves alone what is
// the same in both, so that one fault does not let up while another is set.
func (w WireEnd) Apply(old WireEnd) error {
	spec := w.Spec()
	link, err := netlink.LinkByName(spec.Netdev)
	if err != nil {
		return fmt.Errorf("the wire's interface %s: %w", spec.Netdev, err)
	}
	if old == (WireEnd{}) {
		// Now, and not with the first filter: adding it stops the interface's output for a
		// moment, and Linux 6.12's rxe fails a QP whose packet is refused.
		ingress := &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Parent: netlink.HANDLE_INGRESS}}
		if err := netlink.QdiscAdd(ingress); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("adding an ingress queue to %s: %w", spec.Netdev, err)
		}
	}
	if w.Loss != old.Loss || w.Delay != old.Delay {
		if err := w.shape(link); err != nil {
			return fmt.Errorf("setting loss and delay on %s: %w", spec.Netdev, err)
		}
	}
	if w.BlockRoCE != old.BlockRoCE {
		if err := setFilters(link, w.BlockRoCE, roceFilter(link, 1, unix.ETH_P_IP), roceFilter(link, 2, unix.ETH_P_IPV6)); err != nil {
			return err
		}
	}
	if w.Cut != old.Cut {
		if err := setFilters(link, w.Cut, &netlink.MatchAll{FilterAttrs: ingress(link, 3, unix.ETH_P_ALL), Actions: drop()}); err != nil {
			return err
		}
	}
	if w.Down {
		return spec.Down()
	}
	if old.Cut && !w.Cut {
		if err := forgetNeighbours(link); err != nil {
			return err
		}
	}
	return spec.Up()
}

func (w WireEnd) shape(link netlink.Link) error {
	// The queue is long enough that delay alone drops nothing.
	netem := netlink.NewNetem(
		netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
		netlink.NetemQdiscAttrs{Loss: float32(100 * w.Loss), Latency: uint32(w.Delay.Microseconds()), Limit: 1 << 17})
	if w.Loss == 0 && w.Delay == 0 {
		return netlink.QdiscDel(netem)
	}
	return netlink.QdiscReplace(netem)
}

// setFilters adds or removes filters on arriving packets. A drop on the way out would be reported
// to the sender, which one in the network is not.
func setFilters(link netlink.Link, on bool, filters ...netlink.Filter) error {
	change := netlink.FilterDel
	if on {
		change = netlink.FilterAdd
	}
	for _, filter := range filters {
		if err := change(filter); err != nil {
			return fmt.Errorf("changing a %s filter on %s: %w", filter.Type(), link.Attrs().Name, err)
		}
	}
	return nil
}

func roceFilter(link netlink.Link, priority, protocol uint16) netlink.Filter {
	udp := nl.IPPROTO_UDP
	return &netlink.Flower{FilterAttrs: ingress(link, priority, protocol), EthType: protocol, IPProto: &udp, DestPort: rocePort, Actions: drop()}
}

func ingress(link netlink.Link, priority, protocol uint16) netlink.FilterAttrs {
	return netlink.FilterAttrs{LinkIndex: link.Attrs().Index, Parent: netlink.MakeHandle(0xffff, 0), Priority: priority, Protocol: protocol}
}

func drop() []netlink.Action {
	return []netlink.Action{&netlink.GenericAction{ActionAttrs: netlink.ActionAttrs{Action: netlink.TC_ACT_SHOT}}}
}

// forgetNeighbours ends the address lookups that a cut left failing, which would otherwise fail
// the first connection after it.
func forgetNeighbours(link netlink.Link) error {
	neighbours, err := netlink.NeighList(link.Attrs().Index, netlink.FAMILY_ALL)
	if err != nil {
		return fmt.Errorf("listing the neighbours of %s: %w", link.Attrs().Name, err)
	}
	for _, neighbour := range neighbours {
		if neighbour.State&(netlink.NUD_INCOMPLETE|netlink.NUD_PROBE|netlink.NUD_FAILED) == 0 {
			continue
		}
		if err := netlink.NeighDel(&neighbour); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("forgetting %s: %w", neighbour.IP, err)
		}
	}
	return nil
}
