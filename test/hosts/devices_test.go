package hosts_test

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

// node is the shared link's.
const node = nodes + "/uverbs0"

func withNodeMode(mode fs.FileMode, group int) fitting {
	return func(b *box) {
		require.NoError(b.t, errors.Join(os.Chmod(b.root+node, mode), os.Chown(b.root+node, 0, group)))
	}
}

func withNodeAt(name string) fitting {
	return func(b *box) { require.NoError(b.t, os.Rename(b.root+node, b.root+nodes+"/"+name)) }
}

// withStaleNode leaves what a container has once its device was made anew.
func withStaleNode(b *box) {
	require.NoError(b.t, errors.Join(os.Remove(b.root+node), unix.Mknod(b.root+node, unix.S_IFCHR|0o666, int(unix.Mkdev(231, 223)))))
}

// withSomeNodes makes three devices: the first has no node, the second is usable,
// and the third's node is for root alone.
func withSomeNodes(b *box) {
	require.NoError(b.t, os.Remove(b.root+node))
	b.pass(b.addLink(nil).Link, "")
	third := b.addLink(nil).Link
	b.pass(third, "")
	require.NoError(b.t, os.Chmod(b.root+nodeOf(b.t, third), 0o600))
	asNobody(b)
}

func TestNodes(t *testing.T) {
	sameOnEveryKernel(t)
	inGroup := func(b *box) { b.attr.Credential.Groups = []uint32{44} }
	asDirectory := func(b *box) { require.NoError(b.t, errors.Join(os.Remove(b.root+node), os.Mkdir(b.root+node, 0o755))) }
	closedDirectory := func(b *box) { require.NoError(b.t, os.Chmod(b.root+nodes, 0o700)) }
	onNodevMount := func(b *box) {
		b.mount("tmpfs", nodes, "tmpfs", unix.MS_NODEV)
		b.pass(b.links[0], "")
	}
	runSituations(t, []situation{
		{"missing", []fitting{withoutNodes}, openFails(uverbs.ErrNoNode, "rxe0", node+" does not exist", "`--device "+node+"`")},
		{"renamed", []fitting{withNodeAt("uverbs7")}, works},
		{"stale", []fitting{withStaleNode}, openFails(uverbs.ErrNoNode, "is the node of 231:223, not of 231:192; remove it")},
		{"a directory", []fitting{asDirectory}, openFails(uverbs.ErrNoNode, "is not a character device; remove it")},
		{"for root alone", []fitting{asNobody, withNodeMode(0o600, 0)},
			openFails(fs.ErrPermission, node+" (mode 0600, owner 0:0) as uid 65534", "`chmod 666 "+node+"`")},
		{"for another group", []fitting{asNobody, withNodeMode(0o660, 44)},
			openFails(fs.ErrPermission, "mode 0660, owner 0:44", "`--group-add 44`")},
		{"for our group", []fitting{asNobody, withNodeMode(0o660, 44), inGroup}, works},
		{"in a closed directory", []fitting{asNobody, closedDirectory},
			openFails(fs.ErrPermission, nodes+" (mode 0700", "`chmod 755 "+nodes+"`")},
		{"on a nodev mount", []fitting{onNodevMount}, openFails(fs.ErrPermission, node+" (mode 0666", "mounted nodev")},
		{"denied by the cgroup", []fitting{denyDevices},
			openFails(fs.ErrPermission, node+" (mode 0666", "device cgroup", "`--device "+node+"`")},
	})
}

func TestSeveralDevicesWithSomeNodes(t *testing.T) {
	sameOnEveryKernel(t)
	inBox(t, []fitting{withSomeNodes}, func(t *testing.T, links []rxe.Link) {
		devices, err := uverbs.Devices()
		require.NoError(t, err)
		reasons := map[string]error{}
		for _, d := range devices {
			reasons[d.Name] = d.Err
		}
		require.Len(t, reasons, 3)
		require.NoError(t, reasons[links[1].Name])
		expect(t, reasons[links[0].Name], uverbs.ErrNoNode, links[0].Name, "--device")
		expect(t, reasons[links[2].Name], fs.ErrPermission, links[2].Name, "mode 0600")
		_, err = scm.Open(links[0].Name, nil)
		expect(t, err, uverbs.ErrNoNode, links[0].Name)
		_, err = scm.Open("mlx5_0", nil)
		expect(t, err, uverbs.ErrNoDevice, `"mlx5_0"`, links[0].Name, links[1].Name, links[2].Name)

		works(t, links)
		assert.Equal(t, links[1].Name, open(t, "", nil).Device().Name())
	})
}

func TestSwappedNodesLeadToTheRightDevices(t *testing.T) {
	sameOnEveryKernel(t)
	swap := func(b *box) {
		second := b.addLink(nil).Link
		require.NoError(b.t, os.Rename(b.root+node, b.root+nodeOf(b.t, second)))
		b.pass(second, node)
	}
	inBox(t, []fitting{swap}, func(t *testing.T, links []rxe.Link) {
		for _, link := range links {
			expectGID(t, open(t, link.Name, nil), link.Addr)
		}
		_, err := scm.Open("", nil)
		expect(t, err, os.ErrInvalid, "name one of "+links[0].Name+", "+links[1].Name)
	})
}

func TestADriverWithNoProviderIsNamed(t *testing.T) {
	inBox(t, nil, func(t *testing.T, links []rxe.Link) {
		verbs.Drivers = slices.DeleteFunc(verbs.Drivers, func(d provider.Driver) bool { return d.ID == abi.DriverRXE })
		const cause = "no provider for the driver rxe"
		devices, err := uverbs.Devices()
		require.NoError(t, err)
		require.Len(t, devices, 1)
		require.Equal(t, links[0].Name, devices[0].Name)
		require.Equal(t, "rxe", devices[0].Driver)
		expect(t, devices[0].Err, errors.ErrUnsupported, cause)
		_ = expectOpenFails(t, errors.ErrUnsupported, links[0].Name, cause)
		_, err = scm.Open(links[0].Name, nil)
		expect(t, err, errors.ErrUnsupported, cause)

		dev, err := uverbs.Open(links[0].Name, nil)
		require.NoError(t, err)
		defer dev.Close()
		port, err := dev.Port(1)
		assert.NoError(t, err)
		assert.Equal(t, uverbs.PortActive, port.State)
	})
}

// Each error's own remedy is run, and leads on to the next.
func TestRemediesLeadFromNoModulesToAWorkingHost(t *testing.T) {
	link := rxe.RequireGuest(t)
	t.Cleanup(func() {
		if t.Failed() {
			shell(t, "modprobe rdma_rxe; rdma link add rxe0 type rxe netdev "+link.Netdev+" || true")
		}
		shell(t, "modprobe rdma_ucm")
	})
	shell(t, "rdma link delete "+link.Name+`
		for module in rdma_rxe rdma_ucm rdma_cm iw_cm ib_cm ib_uverbs ib_core; do
			[ ! -d /sys/module/$module ] || rmmod $module
		done`)

	// A kernel that cannot load them by itself has no RDMA netlink either.
	const loader = "/proc/sys/kernel/modprobe"
	usual, err := os.ReadFile(loader)
	require.NoError(t, err)
	func() {
		require.NoError(t, os.WriteFile(loader, []byte("\n"), 0))
		defer func() { require.NoError(t, os.WriteFile(loader, usual, 0)) }()
		_ = expectOpenFails(t, uverbs.ErrNotLoaded, "`modprobe ib_uverbs`")
		expectCheckFails(t, newEmptyBox(t), "not loaded", "modprobe ib_uverbs")
	}()
	// One that can loads ib_core on being asked, which is not enough.
	err = expectOpenFails(t, uverbs.ErrNotLoaded, "`modprobe ib_uverbs`")
	shell(t, remedy(t, err.Error(), "ib_uverbs"))

	err = expectOpenFails(t, uverbs.ErrNoDevice, "the kernel has none")
	expectCheckFails(t, newEmptyBox(t), "no RDMA device", "rdma link add")
	shell(t, strings.Replace(remedy(t, err.Error(), "link add"), "<interface>", link.Netdev, 1))

	require.NoError(t, os.RemoveAll(nodes))
	err = expectOpenFails(t, uverbs.ErrNoNode, node)
	shell(t, remedy(t, err.Error(), "mknod"))

	awaitGID(t, link, link.Addr, link.Addr6)
	works(t, nil)
}
