package uverbs

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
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
		require.NoError(t, err)
		slices.SortFunc(found, func(a, b candidate) int { return strings.Compare(a.node, b.node) })
		return found
	}
	want := complete(fromNetlink())
	require.Len(t, want, 2)
	assert.Equal(t, abi.DriverRXE, want[0].driver)
	assert.NotEqual(t, want[0].number, want[1].number)
	assert.NotEqual(t, want[0].index, want[1].index)
	want[0].index, want[1].index = -1, -1
	assert.Equal(t, want, complete(fromSysfs()))

	nodes := complete(fromNodes(), nil)
	for i := range nodes {
		assert.NoError(t, nodes[i].describe().Err) // which learns the driver
	}
	for i := range want {
		want[i].name = want[i].node
	}
	assert.Equal(t, want, nodes)
}

func TestADeviceThatGoesDuringADumpHidesNoOther(t *testing.T) {
	rxe.CheckLeaks(t)
	first, going, last := rxe.RequireGuest(t), rxe.NewLink(t, nil), rxe.NewLink(t, nil)
	var pages [][]byte
	require.NoError(t, nl.NewNetlinkRequest(abi.NetlinkGetDevices, unix.NLM_F_DUMP).ExecuteIter(unix.NETLINK_RDMA, 0, func(page []byte) bool {
		// The kernel stays one page ahead, so it has told of the second device by now.
		if pages = append(pages, page); len(pages) == 1 {
			require.NoError(t, going.DeleteDevice())
		}
		return true
	}))
	torn, err := sys.ParseNetlink(pages)
	require.NoError(t, err)
	require.Len(t, torn, 2)
	require.Equal(t, going.Name, torn[1].Text(abi.NetlinkDeviceName))
	found, err := settleDump(torn)
	require.NoError(t, err)
	require.Len(t, found, 2)
	assert.Equal(t, []string{first.Name, last.Name}, []string{found[0].name, found[1].name})
	assert.NotEmpty(t, found[1].node)
}
