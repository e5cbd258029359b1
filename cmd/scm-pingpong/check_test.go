package main

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestCheckListsAndTriesEachDevice(t *testing.T) {
	link := rxe.RequireGuest(t)
	down := rxe.NewLink(t, nil)
	require.NoError(t, down.Down())
	p := spawn(t, "--check").exits(exitOK)
	for _, pattern := range []string{
		"memlock limit: ", "rdma_cm node: /dev/infiniband/rdma_cm, mode 0666, owner 0:0, accessible",
		link.Name + ": driver rxe\n  node: /dev/infiniband/uverbs0, mode 0666", "port 1: ACTIVE, Ethernet, MTU 1024",
		link.Addr.String() + ", RoCE v2, interface " + link.Netdev + ` \(chosen\)`,
		"RC by scm: ok", "UD by scm: ok", "RC by cma: ok", "UD by cma: ok", "RC by ucm: ok", "UD by ucm: ok",
		"(?s)" + down.Name + ": driver rxe.*port 1: DOWN.*FAULT: port is down; bring", "\nusable: " + link.Name + "\n",
	} {
		p.awaits(&p.stdout, pattern)
	}
	p = embed(t, "--check --json -d "+down.Name).exits(exitFailure, "no RDMA device is usable")
	d := decode[diagnosis](p)
	assert.False(t, d.Usable)
	require.Len(t, d.Devices, 1)
	assert.False(t, d.Devices[0].Usable)
	p = embed(t, "--check -d rxe99").exits(exitFailure)
	p.awaits(&p.stdout, `no RDMA device is named "rxe99"; there is: .*`+link.Name)
}

func TestCheckExplainsALowMemlockLimit(t *testing.T) {
	device.OneKernel(t, "it starts a process")
	rxe.RequireGuest(t)
	// The binary is reached by a descriptor, since its directory is the tester's alone.
	cmd := exec.Command("sh", "-c", `ulimit -l 16 && exec /proc/self/fd/3 --check`)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	binary, err := os.Open(program)
	require.NoError(t, err)
	defer binary.Close()
	cmd.ExtraFiles = []*os.File{binary}
	p := newInstance(t, strings.Join(cmd.Args, " "))
	p.start(cmd)
	p.exits(exitFailure)
	p.awaits(&p.stdout, "memlock limit: 16 KiB\n  warning: ")
	p.awaits(&p.stdout, "RC by scm: FAULT: .*ulimit")
}

func TestCheckDescribesAConnectX(t *testing.T) {
	link := device.OnlyModel(t, "it is about mlx5")
	device.CheckLeaks(t)
	p := embed(t, "--check").exits(exitOK)
	for _, pattern := range []string{
		"mlx5_0: driver mlx5\n  node: .*, accessible\n  firmware: 16.35.0000\n  port 1: ACTIVE, Ethernet",
		link.Addr.String() + ", RoCE v2, interface " + link.Netdev + ` \(chosen\)`,
		`(?s)mlx5_1: driver mlx5.*port 1: ACTIVE, InfiniBand.*LID \d+\n.*GID 0: .*\(chosen\)\n.*RC by scm: ok.*UD by scm: ok`,
		"only cma needs it", "\nusable: mlx5_0, mlx5_1\n",
	} {
		assert.Regexp(t, pattern, p.stdout.String())
	}
	assert.NotContains(t, p.stdout.String(), "FAULT")

	takePortDown(t, "mlx5_1")
	p = embed(t, "--check -d mlx5_1").exits(exitFailure)
	assert.Contains(t, p.stdout.String(), "FAULT: port is down; check the cable")
	assert.NotContains(t, p.stdout.String(), "ip link", "an InfiniBand port has no interface")
}

func takePortDown(t *testing.T, name string) {
	require.NoError(t, model.SetPort(name, 1, false))
	t.Cleanup(func() { assert.NoError(t, model.SetPort(name, 1, true)) })
}

func TestCheckSaysHowManyPortsThereAre(t *testing.T) {
	device.Logic(t)
	link := device.Require(t)
	p := embed(t, "--check -i 2 -d "+link.Name).exits(exitFailure)
	assert.Regexp(t, "FAULT: .*"+link.Name+" has one port", p.stdout.String())
}

func TestSelfPicksADeviceWithAnActivePort(t *testing.T) {
	device.OnlyModel(t, "it has two devices")
	device.CheckLeaks(t)
	picked := func(line string) string { return embed(t, "--self --json -n 1 "+line).verified(1).Local.Device }
	assert.Equal(t, "mlx5_0", picked(""))
	assert.Equal(t, "mlx5_1", picked("-d mlx5_1"))
	takePortDown(t, "mlx5_0")
	assert.Equal(t, "mlx5_1", picked(""))
	takePortDown(t, "mlx5_1")
	embed(t, "--self --json").fails("port is down")
}
