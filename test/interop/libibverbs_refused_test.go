package interop_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func init() {
	buildOnHost("lonesend", func(output string) *exec.Cmd {
		return exec.Command("gcc", "-Wall", "-o", output, "testdata/lonesend.c", "-libverbs")
	})
}

// The program has none of this library in it.
func TestLinux61NeverFailsASendThatItsOwnFilterDrops(t *testing.T) {
	device.OnlyFull(t, "it waits for a completion that does not come")
	link := rxe.NewLink(t, nil)
	shell := func(script string) string {
		out, err := exec.Command("sh", "-ec", script, link.Netdev, link.Addr.Next().String(), builtProgram(t, "lonesend"), link.Name).CombinedOutput()
		require.NoError(t, err, string(out))
		return strings.TrimSpace(string(out))
	}
	const send = "$2 $3 1 ::ffff:$1"
	shell("ip neigh replace $1 dev $0 lladdr 02:00:00:00:00:99")
	assert.Equal(t, "transport retry counter exceeded", shell(send), "without the filter")

	shell("tc qdisc add dev $0 clsact; tc filter add dev $0 egress matchall action drop")
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	require.NoError(t, err)
	said := shell(send)
	assert.Equal(t, strings.HasPrefix(string(release), "6.1."), said == "no completion", said)
}
