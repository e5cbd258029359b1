package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

const endless = "-n 1000000000 "

// spawnOnTerminal gives the process a terminal for its standard error.
func spawnOnTerminal(t *testing.T, line string) *instance {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { master.Close() })
	require.NoError(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err := os.OpenFile(fmt.Sprintf("/dev/pts/%d", n), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	defer terminal.Close()
	p, cmd := newInstance(t, line), exec.Command(program, strings.Fields(patient+line)...)
	cmd.Stderr = terminal
	p.start(cmd)
	go func() { _, _ = io.Copy(&p.stderr, master) }()
	return p
}

func TestInterruptPrintsWhatWasMeasured(t *testing.T) {
	device.Logic(t)
	device.Require(t)
	for _, line := range []string{"", "--ud", "--bw --op write --depth 4"} {
		server := spawn(t, serving(t)+"--json")
		client := spawnOnTerminal(t, "--json "+endless+line+server.target())
		client.awaits(&client.stderr, `\r.*[1-9]\d* of 1000000000 \(0%\)`)
		client.interrupt()
		r := decode[result](client.exits(exitOK))
		assert.True(t, r.Interrupted, line)
		assert.True(t, r.Verified, line)
		assert.Positive(t, r.Iters, line)
		assert.Positive(t, r.RTT.Max, line)
		assert.Equal(t, r.Iters, decode[served](server.exits(exitOK)).Iters, line)
	}
}

func TestProgressShowsTheDuration(t *testing.T) {
	device.Logic(t)
	device.Require(t)
	client := spawnOnTerminal(t, "--self -e --duration 1h")
	client.awaits(&client.stderr, `\r.*[1-9]\d* in \w+ of 1h0m0s`)
	client.interrupt()
	client.exits(exitOK)
}

func TestInterruptEndsAWaitForASilentServer(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	client, _, req := dialed(t, cmtest.SCM, "")
	ep := accept(t, req, nil)
	echo(t, ep, 2, -1)
	_, err := ep.Recv(cmtest.Context(t), make([]byte, 64))
	require.NoError(t, err)
	client.interrupt()
	r := decode[result](client.exits(exitOK))
	assert.Equal(t, 2, r.Iters)
	assert.True(t, r.Interrupted)
	assert.False(t, r.Verified, "the third iteration has no reply")
}

func TestKeepServesSeveralAtOnceAndOutlivesAKilledClient(t *testing.T) {
	device.OneKernel(t, "it starts two processes")
	device.Require(t)
	server := spawn(t, serving(t)+"--keep ")
	killed := spawn(t, endless+"-e"+server.target())
	killed.awaits(&killed.stdout, "remote:")
	embed(t, "--json -n 3"+server.target()).verified(3)
	require.NoError(t, killed.cmd.Process.Kill())
	server.awaits(&server.stderr, "peer lost|no answer")
	embed(t, "--json -n 3 --ud"+server.target()).verified(3)
	server.interrupt()
	server.exits(exitOK)
}

func TestKilledServerFailsTheClient(t *testing.T) {
	device.OneKernel(t, "it starts two processes")
	device.Require(t)
	server := spawn(t, serving(t))
	target := server.target()
	client := spawn(t, endless+target)
	client.awaits(&client.stdout, "remote:")
	require.NoError(t, server.cmd.Process.Kill())
	client.exits(1).awaits(&client.stderr, "peer lost|no answer")
	<-server.ended
	embed(t, "--json"+target).fails("refused")
}

func TestFailuresNameTheirCause(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	device.Require(t)
	for line, cause := range map[string]string{
		"-d rxe99": `named "rxe99"`, "-i 2": "has one port", "-g 900": "index 900", "--ud -s 4097": "4097 bytes is too large",
	} {
		embed(t, "--self --json "+line).fails(cause)
	}
	server := embed(t, serving(t)+"-m 256")
	embed(t, "--json --ud -s 257"+server.target()).fails("too large for its MTU of 256")
	server.exits(exitFailure, "too large")
}
