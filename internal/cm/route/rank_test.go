package route

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/uverbs"
)

// parseTable reads entries such as "3=10.0.0.1,v1,foreign,if7". Unless marked,
// one is RoCE v2, of this namespace, and on interface 2.
func parseTable(text string) (table []candidate) {
	for _, field := range strings.Fields(text) {
		index, rest, _ := strings.Cut(field, "=")
		marks := strings.Split(rest, ",")
		c := candidate{GIDEntry: uverbs.GIDEntry{GID: gid(marks[0]), Type: uverbs.GIDTypeRoCEv2, Ifindex: 2}, owned: true}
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

// routes is a network of routes such as "10.0.0.0/24,if7,from10.0.0.1,mtu1500". The first that matches
// counts, and a socket takes only one that has a source. Without any, the tables cannot be asked.
type routes string

func (r routes) find(peer netip.Addr, wanted func(marks []string) bool) (netip.Prefix, []string) {
	for _, field := range strings.Fields(string(r)) {
		marks := strings.Split(field, ",")
		if prefix := netip.MustParsePrefix(marks[0]); prefix.Contains(peer) && wanted(marks) {
			return prefix, marks
		}
	}
	return netip.Prefix{}, nil
}

func mark(marks []string, name string) string {
	for _, m := range marks {
		if value, found := strings.CutPrefix(m, name); found {
			return value
		}
	}
	return ""
}

func (r routes) way(from uverbs.GIDEntry, peer netip.Addr) way {
	if r == "" || !peer.IsValid() {
		return way{reach: unknown}
	}
	prefix, marks := r.find(peer, func(marks []string) bool { return mark(marks, "if") == strconv.Itoa(from.Ifindex) })
	if marks == nil {
		return way{reach: unrouted}
	}
	mtu, _ := strconv.Atoi(mark(marks, "mtu"))
	return way{byDefaultRoute + reach(score(prefix.Bits() > 0)), prefix.Bits(), mtu}
}

func (r routes) source(peer netip.Addr) netip.Addr {
	_, marks := r.find(peer, func(marks []string) bool { return mark(marks, "from") != "" })
	return addr(mark(marks, "from"))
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
		{"a port with only RoCE v1", "0=fe80::1,v1 1=10.0.0.1,v1", "", "10.0.0.2", 1},
		{"loopback over a default GID that is no address", "0=fe80::200:ff:fe00:0,foreign 1=127.0.0.1 2=::1", "", "", 1},
		{"a routable address on lo", "1=127.0.0.1 2=10.0.0.1", "192.168.0.1", "", 2},
		{"loopback for a loopback peer", "1=10.0.0.1 2=127.0.0.1", "", "127.0.0.1", 2},
		{"InfiniBand", "0=fe80::2:c903:0:1,ib", "10.0.0.1", "fe80::2:c903:0:2", 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			got, _, found := best(parseTable(c.table), Want{Local: addr(c.local), Peer: gid(c.peer)}, routes(""))
			require.True(t, found)
			assert.Equal(t, c.want, got.Index)
		})
	}
}

func TestRoutesDecideAmongAddresses(t *testing.T) {
	const vlans = "0=fe80::1 1=10.0.0.1 2=10.20.0.1,if20 3=10.20.0.2,if20 4=fe80::1,if20"
	for _, c := range []struct {
		name, routes, local, peer string
		want                      int
		reach                     reach
	}{
		{"a route over a common prefix", "10.0.5.0/24,if20", "", "10.0.5.9", 2, byOwnRoute},
		{"a socket's source on that interface", "10.0.5.0/24,if20,from10.20.0.2", "", "10.0.5.9", 3, byOwnRoute},
		{"a socket's source over a default route", "10.0.5.0/24,if20,from10.20.0.1 0.0.0.0/0,if2", "", "10.0.5.9", 2, byOwnRoute},
		{"a rule or a VRF, where a socket leaves by another port", "0.0.0.0/0,if9,from192.168.0.1 0.0.0.0/0,if20", "", "10.0.5.9", 2, byDefaultRoute},
		{"the handshake's address over a socket's", "10.0.5.0/24,if20,from10.20.0.1", "10.20.0.2", "10.0.5.9", 3, byOwnRoute},
		{"not the handshake's address without a route", "10.0.5.0/24,if20", "10.0.0.1", "10.0.5.9", 2, byOwnRoute},
		{"the nearest, if none has a route", "10.9.0.0/24,if20", "", "10.0.5.9", 1, unrouted},
		{"the link of a link-local peer", "fe80::/64,if20", "", "fe80::2", 4, byOwnRoute},
	} {
		got, way, _ := best(parseTable(vlans), Want{Local: addr(c.local), Peer: gid(c.peer)}, routes(c.routes))
		assert.Equal(t, c.want, got.Index, c.name)
		assert.Equal(t, c.reach, way.reach, c.name)
	}
}

func TestOurRoutesSayNothingOfAnotherNamespace(t *testing.T) {
	got, way, _ := best(parseTable("1=10.0.0.1,foreign 2=10.20.0.1,foreign,if20"), Want{Peer: gid("10.0.5.9")}, routes("10.0.5.0/24,if20,mtu1500"))
	assert.Equal(t, 1, got.Index)
	assert.Equal(t, unknown, way.reach)
	assert.EqualValues(t, 4096, way.mtu())
}

func TestANamedSourceIsTakenInItsFraming(t *testing.T) {
	for v1, want := range map[bool]int{true: 4, false: 5} {
		got, _, _ := best(parseTable(hardware), Want{From: gid("fd00::1"), Peer: gid("fe80::2"), RoCEv1: v1}, routes(""))
		assert.Equal(t, want, got.Index)
	}
}

func TestMTULeavesRoomForTheHeaders(t *testing.T) {
	for ipMTU, want := range map[int]uverbs.MTU{0: 4096, 65536: 4096, 4192: 4096, 4191: 2048, 1500: 1024, 1120: 1024, 1119: 512, 68: 256} {
		assert.Equal(t, want, way{ipMTU: ipMTU}.mtu(), "an interface of %d", ipMTU)
	}
}

func TestATableThatCannotServeSaysWhy(t *testing.T) {
	for _, c := range []struct {
		table string
		w     Want
		want  string
	}{
		{"", Want{}, "port 2 of mlx5_0 has none; give its interface an IP address"},
		{"1=10.0.0.1", Want{RoCEv1: true}, "the peer uses RoCE v1, and port 2 of mlx5_0 does not"},
		{"1=10.0.0.1", Want{From: gid("10.0.0.7")}, "has only 10.0.0.1 (index 1), and not 10.0.0.7"},
		{"0=fe80::1,v1", Want{Peer: gid("10.0.0.2")}, "has only fe80::1 (index 0, RoCE v1);"},
		{"0=10.0.0.1,v1 4=fd00::1", Want{Peer: gid("10.0.0.2")}, "GID 10.0.0.2 is IPv4, and port 2 of mlx5_0 has only fd00::1 (index 4);"},
		{"1=10.0.0.1", Want{Peer: gid("fd00::2")}, "GID fd00::2 is IPv6, and port 2 of mlx5_0 has only 10.0.0.1 (index 1);"},
	} {
		table := parseTable(c.table)
		_, _, found := best(table, c.w, routes(""))
		assert.False(t, found, c.table)
		err := noGID("mlx5_0", 2, table, c.w)
		assert.ErrorIs(t, err, uverbs.ErrNoGID)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestAContainerBorrowsTheGIDOfSoftRoCEsOwnInterface(t *testing.T) {
	table := borrowed(parseTable("0=fe80::1,foreign 1=10.0.0.8,foreign,if9 2=10.0.0.9 3=10.5.0.1,foreign"))
	assert.False(t, slices.ContainsFunc(table, func(c candidate) bool { return c.Index == 2 }), "the container's own address is a candidate")
	got, _, _ := best(table, Want{Local: addr("10.0.0.9"), Peer: gid("10.0.0.7")}, routes(""))
	assert.Equal(t, 3, got.Index)
}

func TestFamilyErrorNamesBothGIDs(t *testing.T) {
	assert.NoError(t, FamilyError(gid("fe80::2"), gid("fd00::1")))
	err := FamilyError(gid("10.0.0.2"), gid("fd00::1"))
	assert.ErrorIs(t, err, uverbs.ErrNoGID)
	assert.ErrorContains(t, err, "10.0.0.2 is IPv4, and ours, fd00::1, is IPv6")
}
