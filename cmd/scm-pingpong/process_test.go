package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

const endless = "-n 1000000000 "

// spawnOnTerminal gives the process a terminal for its standard error.
func spawnOnTerminal(t *testing.T, line string) *instance {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	cmtest.Check(t, err)
	t.Cleanup(func() { master.Close() })
	cmtest.Check(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	cmtest.Check(t, err)
	terminal, err := os.OpenFile(fmt.Sprintf("/dev/pts/%d", n), os.O_RDWR|unix.O_NOCTTY, 0)
	cmtest.Check(t, err)
	defer terminal.Close()
	p, cmd := newInstance(t, line), exec.Command(program, strings.Fields(patient+line)...)
	cmd.Stderr = terminal
	p.start(cmd)
	go func() { _, _ = io.Copy(&p.stderr, master) }()
	return p
}

func TestInterruptPrintsWhatWasMeasured(t *testing.T) {
	rxe.Require(t)
	for _, line := range []string{"", "--ud", "--bw --op write --depth 4"} {
		server := spawn(t, "-p 0 --json")
		client := spawnOnTerminal(t, "--json "+endless+line+server.target())
		client.awaits(&client.stderr, `\r.*[1-9]\d* of 1000000000 \(0%\)`)
		client.interrupt()
		r := decode[result](client.exits(exitOK))
		if !r.Interrupted || !r.Verified || r.Iters == 0 || r.RTT.Max == 0 {
			client.fatalf("want the times of an interrupted run")
		}
		if got := decode[served](server.exits(exitOK)); got.Iters != r.Iters {
			server.fatalf("the client counted %d", r.Iters)
		}
	}
}

func TestInterruptEndsAWaitForASilentServer(t *testing.T) {
	rxe.CheckLeaks(t)
	client, _, req := dialed(t, cmtest.SCM, "")
	ep := accept(t, req, nil)
	echo(t, ep, 2, -1)
	_, err := ep.Recv(cmtest.Context(t), make([]byte, 64))
	cmtest.Check(t, err)
	client.interrupt()
	if r := decode[result](client.exits(exitOK)); r.Iters != 2 || !r.Interrupted || r.Verified {
		client.fatalf("want 2 iterations, and one that was never verified")
	}
}

func TestKeepServesSeveralAtOnceAndOutlivesAKilledClient(t *testing.T) {
	rxe.Require(t)
	server := spawn(t, "--keep -p 0")
	doomed := spawn(t, endless+"-e"+server.target())
	doomed.awaits(&doomed.stdout, "remote:")
	embed(t, "--json -n 3"+server.target()).verified(3)
	cmtest.Check(t, doomed.cmd.Process.Kill())
	server.awaits(&server.stderr, "peer lost|no answer")
	embed(t, "--json -n 3 --ud"+server.target()).verified(3)
	server.interrupt()
	server.exits(exitOK)
}

func TestKilledServerFailsTheClient(t *testing.T) {
	rxe.Require(t)
	server := spawn(t, "-p 0")
	target := server.target()
	client := spawn(t, endless+target)
	client.awaits(&client.stdout, "remote:")
	cmtest.Check(t, server.cmd.Process.Kill())
	client.exits(1).awaits(&client.stderr, "peer lost|no answer")
	<-server.ended
	embed(t, "--json"+target).fails("refused")
}

func TestFailuresNameTheirCause(t *testing.T) {
	rxe.CheckLeaks(t)
	rxe.Require(t)
	for line, cause := range map[string]string{
		"-d rxe99": `named "rxe99"`, "-i 9": "is 9, and must be", "-g 900": "index 900", "--ud -s 4097": "4097 bytes is too large",
	} {
		embed(t, "--self --json "+line).fails(cause)
	}
	server := embed(t, "-p 0 -m 256")
	embed(t, "--json --ud -s 257"+server.target()).fails("too large for its MTU of 256")
	server.exits(exitFailure, "too large")
}
