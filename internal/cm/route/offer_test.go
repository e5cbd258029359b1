package route

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/uverbs"
)

func pickFrom(table string, n routes) func(Want) (Source, error) {
	s := &snapshot{table: parseTable(table)}
	return func(w Want) (Source, error) {
		if c, way, found := best(s.table, w, n); found {
			return s.source(c, way), nil
		}
		return Source{}, noGID("mlx5_0", 1, s.table, w)
	}
}

func TestADialerOffersTheGIDsThatCouldReachThePeer(t *testing.T) {
	var many strings.Builder
	for i := range 30 {
		fmt.Fprintf(&many, "%d=10.%[1]d.0.1 ", i+1)
	}
	for _, c := range []struct {
		name, table, local string
		fixed              *int
		plain              int
		choices            []int
	}{
		{"the handshake's own address needs no list", "0=fe80::1 1=10.0.0.1 2=fd00::1", "10.0.0.1", nil, 1, nil},
		{"others of its family follow it", subnets, "10.1.0.1", nil, 2, []int{2, 1}},
		{"all, on a management network", subnets, "192.168.0.1", nil, 1, []int{1, 2, 3, 4}},
		{"not another namespace's", "1=10.0.0.1,foreign 2=10.1.0.1", "192.168.0.1", nil, 2, nil},
		{"an address on two VLANs once", "1=10.0.0.1 2=10.0.0.1,if7", "192.168.0.1", nil, 1, nil},
		{"as many as fit", many.String(), "10.9.0.1", nil, 9, []int{9, 8, 10, 11, 12, 13, 14, 15, 1, 2}},
		{"uDAPL's index 0 beside v2", hardware, "10.0.0.1", nil, 0, []int{3}},
		{"only v1", "0=fe80::1,v1 1=10.0.0.1,v1", "10.0.0.1", nil, 0, nil},
		{"a link-local GID is said to be v2", "0=fe80::1", "192.168.0.1", nil, 0, []int{0}},
		{"a fixed index alone", hardware, "192.168.0.1", new(3), 3, nil},
		{"a fixed link-local GID is said to be v2", hardware, "10.0.0.1", new(1), 1, []int{1}},
		{"index 0, as for uDAPL", subnets, "10.0.0.1", new(0), 0, nil},
		{"InfiniBand", "0=fe80::2,ib 1=fe80::3,ib", "10.0.0.1", nil, 0, nil},
	} {
		s, w := &snapshot{table: parseTable(c.table)}, Want{Local: addr(c.local)}
		first, err := pickFrom(c.table, "")(w)
		require.NoError(t, err, c.name)
		if c.fixed != nil {
			first = s.source(s.table[*c.fixed], way{})
		}
		offer := s.offer(first, w, addr("10.0.0.2"), c.fixed != nil, routes(""))
		var choices []int
		for _, source := range offer.Choices {
			choices = append(choices, source.Index)
		}
		assert.Equal(t, c.plain, offer.Plain.Index, c.name)
		assert.Equal(t, c.choices, choices, c.name)
	}
}

func TestAListenerTakesTheGIDThatItHasARouteTo(t *testing.T) {
	const table = "1=10.7.0.1,if7 2=10.8.0.1,if8"
	for _, c := range []struct {
		name, routes, local, peers string
		source, taken              int
	}{
		{"the only one with a route", "10.8.0.0/24,if8", "192.168.0.1", "10.99.0.2 10.8.0.2", 2, 1},
		{"its network's route over a default route", "10.8.0.0/24,if8,from10.8.0.1 0.0.0.0/0,if7", "192.168.0.1", "10.99.0.2 10.8.0.2", 2, 1},
		{"the first, by default routes", "0.0.0.0/0,if7", "192.168.0.1", "172.16.0.2 10.7.1.2", 1, 0},
		{"the handshake's own path", "10.8.0.0/24,if8 0.0.0.0/0,if7", "10.7.0.1", "10.99.0.2 10.8.0.2", 1, 0},
		{"the nearest, if the routes cannot be asked", "", "192.168.0.1", "10.99.0.2 10.8.0.2", 2, 1},
		{"one of its own family", "10.0.0.0/24,if8", "192.168.0.1", "fd00::2 10.7.1.2", 1, 1},
	} {
		var peers []uverbs.GID
		for _, peer := range strings.Fields(c.peers) {
			peers = append(peers, gid(peer))
		}
		source, taken, err := pickAmong(peers, addr(c.local), pickFrom(table, routes(c.routes)))
		require.NoError(t, err, c.name)
		assert.Equal(t, [2]int{c.source, c.taken}, [2]int{source.Index, taken}, c.name)
	}
	_, _, err := pickAmong([]uverbs.GID{gid("fd00::2"), gid("fd01::2")}, addr(""), pickFrom(table, ""))
	assert.ErrorContains(t, err, "fd00::2 is IPv6")
}
