package model_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

// The TCP ports on which the programs' servers tell their clients where they are.
const (
	verbsPort = 18515
	dtestPort = 15828
)

// runPair runs a server, and a client that has more arguments, to their ends.
func runPair(t *testing.T, tcpPort int, command []string, clientArgs ...string) (server, client *process) {
	t.Helper()
	server = start(t, command[0], command[1:]...)
	server.awaitListener(tcpPort)
	client = start(t, command[0], slices.Concat(command[1:], clientArgs)...)
	client.requireEnd()
	server.requireEnd()
	return server, client
}

func assertNoDrops(t *testing.T) {
	t.Helper()
	drops, err := model.TakeDrops()
	require.NoError(t, err)
	assert.Empty(t, drops)
}

// onEachPort runs the test under a new model for each kind of port.
func onEachPort(t *testing.T, test func(*testing.T, port)) {
	for _, p := range bothPorts {
		t.Run(p.name, func(t *testing.T) {
			if model.Enter(t, p.on(model.Config{NoMemlock: true})) {
				test(t, p)
			}
		})
	}
}

// command splits a line, and adds the device and the flag that names the port's GID.
func (p port) command(line, gidFlag string) []string {
	command := append(strings.Fields(line), "-d", deviceName)
	if p.gidIndex >= 0 {
		command = append(command, gidFlag, strconv.Itoa(p.gidIndex))
	}
	return command
}

// -e sleeps on completion events, and -N posts through ibv_wr_send.
func TestPingPongs(t *testing.T) {
	device.Logic(t)
	requireProgram(t, "ibv_rc_pingpong", "ibverbs-utils")
	onEachPort(t, func(t *testing.T, p port) {
		for _, line := range []string{
			"ibv_rc_pingpong", "ibv_rc_pingpong -e", "ibv_rc_pingpong -e -N", "ibv_uc_pingpong -e", "ibv_ud_pingpong -e -s 1000", "ibv_srq_pingpong -e",
		} {
			t.Run(line, func(t *testing.T) {
				server, client := runPair(t, verbsPort, p.command(line+" -c -n 40 -r 32", "-g"), "127.0.0.1")
				for _, side := range []*process{server, client} {
					assert.Contains(t, side.printed(), "40 iters in")
					assert.NotContains(t, side.printed(), "invalid data")
				}
				assertNoDrops(t)
			})
		}
	})
}

// Each of these programs spins while it measures the processor's clock, so the short matrix runs four.
func TestPerftest(t *testing.T) {
	device.Logic(t)
	t.Parallel()
	requireProgram(t, "ib_send_bw", "perftest")
	onEachPort(t, func(t *testing.T, p port) {
		lines := []string{"ib_send_bw", "ib_write_bw", "ib_read_bw", "ib_atomic_bw"}
		if device.Full() {
			lines = append(lines, "ib_send_lat", "ib_write_lat", "ib_read_lat", "ib_atomic_lat", "ib_atomic_bw -A CMP_AND_SWAP",
				"ib_send_bw -c UD -s 1024", "ib_send_bw -c UC", "ib_send_bw --use-srq", "ib_write_bw -q 4 -b", "ib_write_bw -s 64 -I 64 -l 4")
		}
		for _, line := range lines {
			t.Run(line, func(t *testing.T) {
				_, client := runPair(t, verbsPort, p.command(line+" -F -n 200", "-x"), "127.0.0.1")
				assert.Regexp(t, `#iterations.*\n +\d+ +\d00 `, client.printed())
				assertNoDrops(t)
			})
		}
	})
}

// A place is a port of one of the model's devices, which are counted from 0.
type place struct{ device, port int }

func (p place) describe(t *testing.T) (name string, port model.Port) {
	t.Helper()
	devices, err := model.Devices()
	require.NoError(t, err)
	return devices[p.device].Name, devices[p.device].Ports[p.port-1]
}

// useUDAPL makes uDAPL's providers "scm" and "ucm" open a port. It returns the port's IPv4 address.
func useUDAPL(t *testing.T, at place) string {
	t.Helper()
	const line = "%s u2.0 nonthreadsafe default libdaplo%[1]s.so.2 dapl.2.0 \"%s %d\" \"\"\n"
	name, port := at.describe(t)
	conf := filepath.Join(t.TempDir(), "dat.conf")
	require.NoError(t, os.WriteFile(conf, []byte(fmt.Sprintf(line, "scm", name, at.port)+fmt.Sprintf(line, "ucm", name, at.port)), 0o600))
	// Under model.Enter the process is the test's own. t.Setenv would refuse a parallel test.
	require.NoError(t, os.Setenv("DAT_OVERRIDE", conf))
	require.NoError(t, os.Setenv("DAPL_SCM_NETDEV", port.Netdev))
	return port.Addr.String()
}

// uDAPL's datagrams have no GRH, so its ucm provider and its UD endpoints need InfiniBand. The pairs
// run side by side, since dtestx sleeps for six seconds.
func TestUDAPL(t *testing.T) {
	device.Logic(t)
	t.Parallel()
	requireProgram(t, "dtestcm", "dapl2-utils")
	var running sync.WaitGroup
	defer running.Wait()
	pair := func(p port, line, clientFlags, success string) {
		running.Go(func() {
			t.Run(p.name+" "+line, func(t *testing.T) {
				if !model.Enter(t, p.on(model.Config{NoMemlock: true})) {
					return
				}
				server, client := runPair(t, dtestPort, strings.Fields(line), strings.Fields(clientFlags+" -h "+useUDAPL(t, place{0, 1}))...)
				for _, side := range []*process{server, client} {
					assert.Contains(t, side.printed(), success)
					assert.NotContains(t, side.printed(), "ERR")
				}
			})
		})
	}
	for provider, ports := range map[string][]port{"scm": bothPorts, "ucm": {infiniBand}} {
		for _, p := range ports {
			pair(p, "dtestcm -w -c 20 -P "+provider, "", "ALL 20 CONNECTED")
			pair(p, "dtestx -P "+provider, "-c", "immed/atomic test PASSED")
		}
		pair(infiniBand, "dtestcm -u -w -c 20 -P "+provider, "", "ALL 20 CONNECTED")
	}
	// With scm, dtestx would destroy each AH twice, in dat_ib_ud_ah_free and in dapli_cm_dealloc.
	pair(infiniBand, "dtestx -u -P ucm", "-c", "UD test PASSED")
}
