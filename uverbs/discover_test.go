package uverbs

import (
	"slices"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestSourcesOfDiscoveryAgree(t *testing.T) {
	rxe.CheckLeaks(t)
	rxe.NewLink(t, nil)
	complete := func(found []candidate, err error) []candidate {
		if err != nil {
			t.Fatal(err)
		}
		slices.SortFunc(found, func(a, b candidate) int { return strings.Compare(a.node, b.node) })
		return found
	}
	want := complete(fromNetlink())
	if len(want) != 2 || want[0].driver != abi.DriverRXE || want[0].number == want[1].number {
		t.Fatalf("netlink found %+v, want two rxe devices", want)
	}
	if got := complete(fromSysfs()); !slices.Equal(got, want) {
		t.Errorf("sysfs found %+v, netlink %+v", got, want)
	}

	nodes := complete(fromNodes(), nil)
	for i := range nodes {
		if info := nodes[i].describe(); info.Err != nil { // which learns the driver
			t.Error(info.Err)
		}
	}
	for i := range want {
		want[i].name = want[i].node
	}
	if !slices.Equal(nodes, want) {
		t.Errorf("the nodes gave %+v, netlink %+v", nodes, want)
	}
}
