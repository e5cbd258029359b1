package model_test

import (
	"os/exec"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/fixture/testenv"
)

// verifyArgs selects a case of the program in testdata. Its second side uses the last port.
func verifyArgs(p port, config model.Config, name string) []string {
	peerPort := "1"
	if config.TwoPorts {
		peerPort = "2"
	}
	return []string{name, deviceName, "1", deviceName, peerPort, strconv.Itoa(p.gidIndex)}
}

func verifyCommand(t *testing.T, p port, config model.Config, name string) *exec.Cmd {
	t.Helper()
	return model.Command(p.on(config), requireBuilt(t, "verify"), verifyArgs(p, config, name)...)
}

// runModel runs a command of [model.Command] to its end.
func runModel(t *testing.T, cmd *exec.Cmd) (status int, output string) {
	t.Helper()
	out, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState, "%v", err)
	if cmd.ProcessState.ExitCode() == model.ExitUnsupported {
		testenv.Lack(t, string(out))
	}
	return cmd.ProcessState.ExitCode(), string(out)
}

func requireSuccess(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	status, output := runModel(t, cmd)
	require.Zero(t, status, output)
}

// verify runs each case as a subtest, on a new model.
func verify(t *testing.T, label string, p port, config model.Config, cases ...string) {
	for _, name := range cases {
		t.Run(label+"/"+name, func(t *testing.T) { requireSuccess(t, verifyCommand(t, p, config, name)) })
	}
}

func TestPayloadsArrive(t *testing.T) {
	verify(t, roce.name, roce, model.Config{}, "rc")
	verify(t, infiniBand.name, infiniBand, model.Config{}, "ud")
}

func TestOperations(t *testing.T) {
	device.Logic(t)
	for _, p := range bothPorts {
		verify(t, p.name, p, model.Config{TwoPorts: true}, "rc", "uc", "ud", "multicast", "atomics", "windows", "srq", "resize", "events")
	}
}

func TestRegions(t *testing.T) {
	device.Logic(t)
	verify(t, roce.name, roce, model.Config{}, "chosen_address", "on_demand", "dmabuf", "reregister")
}

func TestCounters(t *testing.T) {
	device.Logic(t)
	requireSuccess(t, verifyCommand(t, infiniBand, model.Config{}, "counters"))
}

func TestEachKindOfGID(t *testing.T) {
	device.Logic(t)
	for _, p := range []port{
		{"RoCE v1", model.RoCE, 0}, {"RoCE v2 link-local", model.RoCE, 1}, {"RoCE v2 over IPv6", model.RoCE, 5},
		{"InfiniBand with a GRH", model.InfiniBand, 0},
	} {
		verify(t, p.name, p, model.Config{}, "rc", "ud")
	}
	verify(t, roce.name, roce, model.Config{}, "roce_gids")
	verify(t, infiniBand.name, infiniBand, model.Config{}, "infiniband_gids")
}

func TestOtherKernelsAndDevices(t *testing.T) {
	device.Logic(t)
	for name, config := range map[string]model.Config{
		"CQE version 0": {CQEVersion0: true}, "no write combining": {NoWriteCombining: true},
		"static UARs": {StaticUARs: true}, "no ioctl": {NoIoctl: true},
	} {
		verify(t, name, roce, config, "rc", "ud", "srq", "events")
	}
	verify(t, "virtual function", port{"", model.InfiniBand, 0}, model.Config{VirtualFunction: true, ZeroGUIDs: true}, "rc", "ud")
	verify(t, "only RoCE v1", port{"", model.RoCE, 1}, model.Config{RoCEv1Only: true}, "rc", "ud")
}

func TestFailures(t *testing.T) {
	device.Logic(t)
	for _, p := range bothPorts {
		verify(t, p.name, p, model.Config{}, "errors", "not_ready", "overrun", "fatal", "loss")
	}
	verify(t, roce.name, roce, model.Config{}, "injected")
}

func TestRemoval(t *testing.T) {
	device.Logic(t)
	cmd := verifyCommand(t, roce, model.Config{Removable: true}, "removal")
	cmd.Env = append(cmd.Env, "RDMAV_ALLOW_DISASSOC_DESTROY=1")
	requireSuccess(t, cmd)
}

func TestCountersWrap(t *testing.T) {
	device.Logic(t)
	t.Parallel()
	requireSuccess(t, verifyCommand(t, infiniBand, model.Config{}, "wrap"))
}

func TestTenThousandQPs(t *testing.T) {
	device.Logic(t)
	t.Parallel()
	requireSuccess(t, verifyCommand(t, roce, model.Config{NoMemlock: true}, "many"))
}

func TestWrongPathsLeadNowhere(t *testing.T) {
	device.Logic(t)
	verify(t, roce.name, roce, model.Config{TwoPorts: true}, "paths", "roce_paths")
	verify(t, infiniBand.name, infiniBand, model.Config{TwoPorts: true}, "paths", "infiniband_paths")
}

func TestBrokenRulesAreRefused(t *testing.T) {
	device.Logic(t)
	verify(t, roce.name, roce, model.Config{}, "commands", "doorbell", "pins")
}

func TestUntakenViolationFailsTheRun(t *testing.T) {
	device.Logic(t)
	status, output := runModel(t, verifyCommand(t, roce, model.Config{}, "unmapped"))
	assert.Equal(t, model.ExitViolation, status)
	assert.Contains(t, output, "was unmapped or protected while the device was using it")
}
