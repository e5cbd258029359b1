package uverbs

import (
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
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

func TestADeviceThatGoesDuringADumpHidesNoOther(t *testing.T) {
	rxe.CheckLeaks(t)
	first, going, last := rxe.Require(t), rxe.NewLink(t, nil), rxe.NewLink(t, nil)
	ok := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	var pages [][]byte
	ok(nl.NewNetlinkRequest(abi.NetlinkGetDevices, unix.NLM_F_DUMP).ExecuteIter(unix.NETLINK_RDMA, 0, func(page []byte) bool {
		// The kernel stays one page ahead, so it has told of the second device by now.
		if pages = append(pages, page); len(pages) == 1 {
			ok(going.DeleteDevice())
		}
		return true
	}))
	torn, err := sys.ParseNetlink(pages)
	ok(err)
	if len(torn) != 2 || torn[1].Text(abi.NetlinkDeviceName) != going.Name {
		t.Fatalf("the dump has %d devices, want two that end with the deleted one", len(torn))
	}
	found, err := settleDump(torn)
	ok(err)
	if len(found) != 2 || found[0].name != first.Name || found[1].name != last.Name || found[1].node == "" {
		t.Errorf("found %+v, want %s and %s", found, first.Name, last.Name)
	}
}
