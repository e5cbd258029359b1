package rxe

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe/internal/remote"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

const roleEnv = "PURERDMA_ROLE"

var roles = map[string]func(Link, []string) error{}

// casting tells a new process which role to play.
type casting struct {
	Role string
	Link Link
}

// RegisterRole names a function that tests can run in a process of its own, by [Start] or
// [Peer.Start]. Call it before [Main], from TestMain or an init function, once for each name.
//
// The function talks to the test through os.Stdin and os.Stdout. Its process exits when it
// returns: with status 0, or with status 1 and the error in the test's log.
func RegisterRole(name string, role func(link Link, args []string) error) {
	if mainCalled || roles[name] != nil {
		panic(fmt.Sprintf("rxe: role %q must be registered once, before Main", name))
	}
	roles[name] = role
}

// playRole does not return if this process was started for a role.
func playRole() {
	text := os.Getenv(roleEnv)
	if text == "" {
		return
	}
	var cast casting
	if err := json.Unmarshal([]byte(text), &cast); err != nil || roles[cast.Role] == nil {
		exit(fmt.Errorf("%s=%s names no role", roleEnv, text))
	}
	_ = os.Unsetenv(roleEnv)
	if err := roles[cast.Role](cast.Link, os.Args[1:]); err != nil {
		exit(fmt.Errorf("role %s: %w", cast.Role, err))
	}
	os.Exit(0)
}

// Start runs a role in a child process on this machine, with the link of [Require]. In a guest the
// child has a cgroup of its own, so its RDMA objects do not count as the test's.
func Start(t testing.TB, role string, args ...string) *Process {
	t.Helper()
	return StartOn(t, Require(t), role, args...)
}

// StartOn is [Start] with another link, such as one from [NewLink].
func StartOn(t testing.TB, link Link, role string, args ...string) *Process {
	t.Helper()
	cmd := roleCommand(t, link, role, args)
	var server remote.Server
	if vm.Inside() && !testenv.UnderModel() {
		server.Cgroups = vm.Cgroups
	}
	near, far := net.Pipe()
	served := make(chan struct{})
	go func() {
		defer close(served)
		_ = server.Serve(far)
	}()
	t.Cleanup(func() {
		_ = near.Close()
		<-served
	})
	return start(t, remote.NewClient(near), role, cmd)
}

func roleCommand(t testing.TB, link Link, role string, args []string) remote.Command {
	t.Helper()
	if roles[role] == nil {
		t.Fatalf("no role %q: call rxe.RegisterRole before rxe.Main", role)
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cast, err := json.Marshal(casting{Role: role, Link: link})
	if err != nil {
		t.Fatal(err)
	}
	cmd := command(t, append([]string{self}, args...)...)
	cmd.Env = append(cmd.Env, roleEnv+"="+string(cast))
	return cmd
}

func command(t testing.TB, args ...string) remote.Command {
	t.Helper()
	dir, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	return remote.Command{Args: args, Env: os.Environ(), Dir: dir}
}
