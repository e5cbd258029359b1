package main

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestCheckListsAndTriesEachDevice(t *testing.T) {
	link := rxe.RequireGuest(t)
	down := rxe.NewLink(t, nil)
	cmtest.Check(t, down.Down())
	p := spawn(t, "--check").exits(exitOK)
	for _, pattern := range []string{
		"memlock limit: ", "rdma_cm node: /dev/infiniband/rdma_cm, mode 0666, owner 0:0, accessible",
		link.Name + ": driver rxe\n  node: /dev/infiniband/uverbs0, mode 0666", "port 1: ACTIVE, Ethernet, MTU 1024",
		link.Addr.String() + ", RoCE v2, interface " + link.Netdev + ` \(chosen\)`,
		"RC by scm: ok", "UD by scm: ok", "RC by cma: ok", "UD by cma: ok",
		"(?s)" + down.Name + ": driver rxe.*port 1: DOWN.*FAULT: port is down; bring", "\nusable: " + link.Name + "\n",
	} {
		p.awaits(&p.stdout, pattern)
	}
	p = embed(t, "--check --json -d "+down.Name).exits(exitFailure, "no RDMA device is usable")
	if d := decode[diagnosis](p); d.Usable || len(d.Devices) != 1 || d.Devices[0].Usable {
		p.fatalf("want one device that is not usable")
	}
	p = embed(t, "--check -d rxe99").exits(exitFailure)
	p.awaits(&p.stdout, `no RDMA device is named "rxe99"; there is: .*`+link.Name)
}

func TestCheckExplainsALowMemlockLimit(t *testing.T) {
	rxe.RequireGuest(t)
	// The binary is reached by a descriptor, since its directory is the tester's alone.
	cmd := exec.Command("sh", "-c", `ulimit -l 16 && exec /proc/self/fd/3 --check`)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	binary, err := os.Open(program)
	cmtest.Check(t, err)
	defer binary.Close()
	cmd.ExtraFiles = []*os.File{binary}
	p := newInstance(t, strings.Join(cmd.Args, " "))
	p.start(cmd)
	p.exits(exitFailure)
	p.awaits(&p.stdout, "memlock limit: 16 KiB\n  warning: ")
	p.awaits(&p.stdout, "RC by scm: FAULT: .*ulimit")
}
