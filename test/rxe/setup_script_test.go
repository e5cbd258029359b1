package rxe_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

// The script runs on the second guest, where rdma_rxe can be unloaded under no other test.
func TestSetupScript(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	peer := rxe.RequirePeer(t)
	step := func(name, script string, wantStatus int, want string) {
		t.Helper()
		process := peer.Shell("exec 2>&1; set -e; setup=../../scripts/setup-rxe.sh; " + script)
		status := process.Wait()
		out, _ := io.ReadAll(process)
		require.Equal(t, wantStatus, status)
		require.Contains(t, string(out), want)
	}
	wire := peer.Remote

	step("wrong usage", "$setup --undo eth0", 2, "usage:")
	step("no such interface", "$setup eth7", 1, "no interface eth7")
	step("a name that is taken", "$setup --name "+wire.Name, 1, "choose another")
	step("another's device", "$setup --name "+wire.Name+" --undo; test -e /sys/class/infiniband/"+wire.Name, 0, "did not make it")

	step("a bare machine", "rdma link delete "+wire.Name+"; rmmod rdma_rxe", 0, "")
	step("no module", `cd /lib/modules/$(uname -r); mv rdma_rxe.ko away; trap "mv $PWD/away $PWD/rdma_rxe.ko" EXIT; cd -; $setup `+wire.Netdev,
		1, "linux-modules-extra-")

	const ready = "rxe0 is ready on rxe0-net: address 198.18.71.1, GID index 1"
	step("a dummy interface", "$setup", 0, ready)
	step("again", "$setup", 0, ready)
	step("traffic", "ibv_rc_pingpong -d rxe0 -g 1 -n 5 -e & "+awaitPingPong+"; ibv_rc_pingpong -d rxe0 -g 1 -n 5 -e 198.18.71.1; wait $!", 0, "5 iters")
	step("a named interface", "$setup --name second "+wire.Netdev, 0, "second is ready on "+wire.Netdev+": address "+wire.Addr.String())

	step("undo one", "$setup --undo; test ! -e /sys/class/net/rxe0-net; echo left: $(ls /sys/class/infiniband)", 0, "left: second\n")
	step("undo the last", "$setup --name second --undo; test ! -e /sys/module/rdma_rxe; test -e /sys/class/net/"+wire.Netdev, 0, "unloading")
	step("undo again", "$setup --undo", 0, "")
}
