package route

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestTheRightPortIsChosen(t *testing.T) {
	up := func(device string, number int, table string) port {
		p := port{device: device, number: number, active: true}
		for _, c := range parseTable(table) {
			p.gids = append(p.gids, c.GIDEntry)
		}
		return p
	}
	down := func(p port) port { p.active = false; return p }
	a, b, b2 := up("a", 1, "0=fe80::1 1=10.0.0.1"), up("b", 1, "0=fe80::1,if3 1=10.1.0.1,if3"), up("b", 2, "1=10.2.0.1")
	bare := up("bare", 1, "0=fe80::5")
	for _, c := range []struct {
		name          string
		ports         []port
		sources, want string
	}{
		{"the route's device", []port{a, b}, "10.1.0.1", "b/1"},
		{"the route's port", []port{a, b, b2}, "10.2.0.1", "b/2"},
		{"a name's second address", []port{a, b}, "192.168.0.1 10.1.0.1", "b/1"},
		{"a name's first address", []port{a, b}, "10.1.0.1 10.0.0.1", "b/1"},
		{"the zone's device", []port{a, b}, "fe80::1%3", "b/1"},
		{"the active leg of a bond", []port{down(a), up("c", 1, "1=10.0.0.1"), b}, "10.0.0.1", "c/1"},
		{"not by a RoCE v1 entry", []port{up("old", 1, "0=10.9.0.1,v1"), b}, "10.9.0.1", "b/1"},
		{"the only device", []port{b, b2}, "127.0.0.1", "b/1"},
		{"the only device, to say that it is down", []port{down(a)}, "127.0.0.1", "a/1"},
		{"the only active port", []port{down(a), down(b), b2}, "127.0.0.1", "b/2"},
		{"the only port with an address", []port{bare, b}, "127.0.0.1", "b/1"},
		{"InfiniBand, which needs none", []port{bare, up("ib", 1, "0=fe80::2,ib")}, "127.0.0.1", "ib/1"},
		{"several as fit", []port{a, bare, b, b2}, "192.168.0.1", "name one of a, b: "},
	} {
		t.Run(c.name, func(t *testing.T) {
			var sources []netip.Addr
			for _, source := range strings.Fields(c.sources) {
				sources = append(sources, addr(source))
			}
			p, err := choosePort(c.ports, sources, "peer:1")
			if got := fmt.Sprintf("%s/%d", p.device, p.number); err == nil && got != c.want {
				t.Errorf("chose %s, want %s", got, c.want)
			} else if err != nil && (!strings.Contains(err.Error(), c.want) || p.device != "a") {
				t.Errorf("got %v, want %s", err, c.want)
			}
		})
	}
}
