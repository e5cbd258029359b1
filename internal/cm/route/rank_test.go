package route

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/uverbs"
)

// parseTable reads entries such as "3=10.0.0.1,v1,foreign,if7". Unless marked,
// one is RoCE v2, of this namespace, and on interface 2.
func parseTable(text string) (table []candidate) {
	for _, field := range strings.Fields(text) {
		index, rest, _ := strings.Cut(field, "=")
		marks := strings.Split(rest, ",")
		c := candidate{uverbs.GIDEntry{GID: gid(marks[0]), Type: uverbs.GIDTypeRoCEv2, Ifindex: 2}, true}
		c.Index, _ = strconv.Atoi(index)
		for _, mark := range marks[1:] {
			switch mark {
			case "v1":
				c.Type = uverbs.GIDTypeRoCEv1
			case "ib":
				c.Type, c.Ifindex, c.owned = uverbs.GIDTypeIB, 0, false
			case "foreign":
				c.owned = false
			default:
				c.Ifindex, _ = strconv.Atoi(strings.TrimPrefix(mark, "if"))
			}
		}
		table = append(table, c)
	}
	return table
}

func addr(text string) netip.Addr {
	if text == "" {
		return netip.Addr{}
	}
	return netip.MustParseAddr(text)
}

func gid(text string) uverbs.GID { return addr(text).As16() }

const (
	// A hardware port has each address twice.
	hardware = "0=fe80::1,v1 1=fe80::1 2=10.0.0.1,v1 3=10.0.0.1 4=fd00::1,v1 5=fd00::1"
	subnets  = "0=fe80::1 1=10.0.0.1 2=10.1.0.1 3=fd00::1 4=fd01::1"
)

func TestTheRightGIDIsChosen(t *testing.T) {
	for _, c := range []struct {
		name, table, local, peer string
		want                     int
	}{
		{"v2 and IPv4 by default", hardware, "", "", 3},
		{"loopback says nothing of the family", hardware, "::1", "", 3},
		{"v2 of the route's IPv4 address", hardware, "10.0.0.1", "", 3},
		{"v2 of the route's IPv6 address", hardware, "fd00::1", "", 5},
		{"v2 of the route's link-local address", hardware, "fe80::1%2", "", 1},
		{"the peer's family over the route's", hardware, "10.0.0.1", "fd00::2", 5},
		{"a link-local peer", hardware, "fd00::1", "fe80::2", 1},
		{"a routable peer on a link-local route", hardware, "fe80::1%2", "fd00::2", 5},
		{"v2 of another address over v1 of the route's", "0=10.0.0.1,v1 1=10.0.0.2", "10.0.0.1", "", 1},
		{"holes", "1=fe80::1 7=fd00::1 200=10.0.0.1", "", "", 200},
		{"only IPv6", "0=fe80::1 1=fd00::1", "127.0.0.1", "", 1},
		{"only IPv6, on an IPv4 management network", "0=fe80::1 1=fd00::1", "192.168.0.1", "", 1},
		{"only link-local", "0=fe80::1", "192.168.0.1", "", 0},
		{"IPv4, on an IPv6 management network", "0=fe80::1 1=10.0.0.1", "fd99::1", "", 1},
		{"IPv4, on another interface's link-local route", "0=fe80::1 1=10.0.0.1", "fe80::9%5", "", 1},
		{"the management network's family", subnets, "fd99::1", "", 3},
		{"routable IPv6 over link-local IPv4", "0=169.254.0.1 1=fd00::1", "", "", 1},
		{"the route's among several", subnets, "10.1.0.1", "10.0.0.2", 2},
		{"the peer's IPv4 subnet", subnets, "192.168.0.1", "10.1.0.2", 2},
		{"the peer's IPv6 subnet", subnets, "", "fd01::2", 4},
		{"the first of equals", subnets, "", "", 1},
		{"ours over another namespace's", "0=10.0.0.1,foreign 1=10.5.0.1", "", "10.0.0.2", 1},
		{"our IPv6 over their IPv4", "0=10.0.0.1,foreign 1=fd00::1", "192.168.0.1", "", 1},
		{"the host's, in a container that has none", "0=fe80::1,foreign 1=10.0.0.1,foreign", "172.17.0.2", "", 1},
		{"a real link-local address over the default GID", "0=fe80::1,foreign 1=fe80::77", "", "fe80::2", 1},
		{"the VLAN of the zone", "0=fe80::1 1=fe80::1,if7 2=fe80::1,if8", "fe80::1%7", "fe80::2", 1},
		{"InfiniBand", "0=fe80::2:c903:0:1,ib", "10.0.0.1", "fe80::2:c903:0:2", 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			got, ok := best(parseTable(c.table), Want{addr(c.local), gid(c.peer)})
			if !ok || got.Index != c.want {
				t.Errorf("chose %+v (%v), want index %d", got, ok, c.want)
			}
		})
	}
}

func TestATableThatCannotServeSaysWhy(t *testing.T) {
	for _, c := range []struct{ table, peer, want string }{
		{"", "", "port 2 of mlx5_0 has no RoCE v2 entry; give its interface an IP address"},
		{"0=fe80::1,v1 1=10.0.0.1,v1", "10.0.0.2", "has no RoCE v2 entry"},
		{"0=10.0.0.1,v1 4=fd00::1", "10.0.0.2", "GID 10.0.0.2 is IPv4, and port 2 of mlx5_0 has only fd00::1 (index 4);"},
		{"1=10.0.0.1", "fd00::2", "GID fd00::2 is IPv6, and port 2 of mlx5_0 has only 10.0.0.1 (index 1);"},
	} {
		table, w := parseTable(c.table), Want{Peer: gid(c.peer)}
		if got, ok := best(table, w); ok {
			t.Errorf("%q: chose %+v", c.table, got)
		}
		if err := noGID("mlx5_0", 2, table, w); !errors.Is(err, uverbs.ErrNoGID) || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q: got %v, want %q", c.table, err, c.want)
		}
	}
}

func TestAContainerBorrowsTheGIDOfSoftRoCEsOwnInterface(t *testing.T) {
	table := borrowed(parseTable("0=fe80::1,foreign 1=10.0.0.8,foreign,if9 2=10.0.0.9 3=10.5.0.1,foreign"))
	if slices.ContainsFunc(table, func(c candidate) bool { return c.Index == 2 }) {
		t.Error("the container's own address is still a candidate")
	}
	if got, _ := best(table, Want{addr("10.0.0.9"), gid("10.0.0.7")}); got.Index != 3 {
		t.Errorf("chose %+v", got)
	}
}

func TestFamilyErrorNamesBothGIDs(t *testing.T) {
	if err := FamilyError(gid("fe80::2"), gid("fd00::1")); err != nil {
		t.Error(err)
	}
	err := FamilyError(gid("10.0.0.2"), gid("fd00::1"))
	if !errors.Is(err, uverbs.ErrNoGID) || !strings.Contains(err.Error(), "10.0.0.2 is IPv4, and ours, fd00::1, is IPv6") {
		t.Error(err)
	}
}
