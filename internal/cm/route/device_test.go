package route

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/purerdma/purerdma/uverbs"
)

func up(device string, number int, table string) port {
	return port{device: device, number: number, state: uverbs.PortActive, table: parseTable(table)}
}

// chosenPort names the port for a peer whose addresses a socket reaches from sources. A "-" is no route.
func chosenPort(ports []port, sources string, n routes, ipoib ...ipoibLink) string {
	var addrs []netip.AddrPort
	for i := range strings.Fields(sources) {
		addrs = append(addrs, netip.AddrPortFrom(addr("10.99.0.9"), uint16(i)))
	}
	p, err := choosePort(ports, addrs, func(to netip.AddrPort) (netip.Addr, error) {
		if source := strings.Fields(sources)[to.Port()]; source != "-" {
			return addr(source), nil
		}
		return netip.Addr{}, errors.New("no route")
	}, n, func() []ipoibLink { return ipoib })
	return strings.TrimSuffix(fmt.Sprintf("%s/%d %v", p.device, p.number, err), " <nil>")
}

func TestTheRightPortIsChosen(t *testing.T) {
	down := func(p port) port { p.state = uverbs.PortDown; return p }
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
		{"a port with only RoCE v1", []port{up("old", 1, "0=10.9.0.1,v1"), b}, "10.9.0.1", "old/1"},
		{"the only device", []port{b, b2}, "127.0.0.1", "b/1"},
		{"the only device, to say that it is down", []port{down(a)}, "127.0.0.1", "a/1"},
		{"the only active port", []port{down(a), down(b), b2}, "127.0.0.1", "b/2"},
		{"the only port with an address", []port{bare, b}, "127.0.0.1", "b/1"},
		{"InfiniBand, which needs none", []port{bare, up("ib", 1, "0=fe80::2,ib")}, "127.0.0.1", "ib/1"},
		{"the source's device, though the route leaves by lo", []port{up("lo", 1, "1=127.0.0.1,if1"), a}, "10.0.0.1", "a/1"},
		{"no route at all", []port{a}, "-", "/0 no route"},
	} {
		assert.Equal(t, c.want, chosenPort(c.ports, c.sources, ""), c.name)
	}
	assert.Regexp(t, "^a/1 .* leaves from 192.168.0.1, .*name one of a, b: ", chosenPort([]port{a, bare, b, b2}, "192.168.0.1", ""))
}

func TestAPortWithARouteOfItsOwnIsChosen(t *testing.T) {
	ports := []port{up("a", 1, "1=10.0.0.1"), up("b", 1, "1=10.1.0.1,if3")}
	assert.Equal(t, "b/1", chosenPort(ports, "192.168.0.1", "10.99.0.0/24,if3"))
	assert.Equal(t, "b/1", chosenPort(ports, "-", "10.99.0.0/24,if3"), "the main table has no route")
	assert.Equal(t, "b/1", chosenPort(ports, "192.168.0.1", "0.0.0.0/0,if2 10.99.0.0/16,if3"), "the longer prefix")
	assert.Regexp(t, "^a/1 several .* have a route to 10.99.0.9; name one of a, b", chosenPort(ports, "192.168.0.1", "0.0.0.0/0,if2 0.0.0.0/0,if3"))
}

func TestAnIPoIBAddressLeadsToItsPort(t *testing.T) {
	ports := []port{up("a", 1, "0=fe80::a:1,ib"), up("b", 1, "0=fe80::b:1,ib"), up("b", 2, "0=fec0::b:2,ib")}
	link := func(portGID, ip string) ipoibLink {
		return ipoibLink{append([]byte{0, 0, 1, 7}, addr(portGID).AsSlice()...), []netip.Addr{addr(ip)}}
	}
	links := []ipoibLink{link("fe80::b:1", "10.1.0.1"), link("fe80::b:2", "10.2.0.1"), link("fe80::b:2", "10.2.8.1"), link("fe80::a:1", "fe80::77")}
	for source, want := range map[string]string{"10.1.0.1": "b/1", "10.2.0.1": "b/2", "10.2.8.1": "b/2", "fe80::77%4": "a/1"} {
		assert.Equal(t, want, chosenPort(ports, source, "", links...), source)
	}
}
