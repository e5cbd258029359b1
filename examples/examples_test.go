// Package examples_test runs the example programs as a user would.
package examples_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rdmanet"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

// programs has the path of each example.
var programs = map[string]string{}

func TestMain(m *testing.M) {
	for _, name := range []string{"blobstore", "heartbeat", "hello", "httpservice", "kvcache"} {
		programs[name] = cmtest.BuildProgram("examples/" + name)
	}
	device.Main(m)
}

func command(t *testing.T, program string, args ...string) *exec.Cmd {
	if program != "httpservice" { // which chooses by the route
		args = append([]string{"-d", device.Require(t).Name}, args...)
	}
	return exec.CommandContext(cmtest.Context(t), programs[program], args...)
}

// server is a program that runs until it is interrupted.
type server struct {
	cmd     *exec.Cmd
	lines   *bufio.Scanner
	stderr  bytes.Buffer
	address string
}

func startServer(t *testing.T, program string, args ...string) *server {
	s := &server{cmd: command(t, program, args...)}
	s.cmd.Stderr = &s.stderr
	stdout, err := s.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, s.cmd.Start())
	t.Cleanup(func() { _ = s.cmd.Wait() }) // its context has killed it by then
	s.lines = bufio.NewScanner(stdout)
	s.address = strings.TrimPrefix(s.line(t), "listening on ")
	return s
}

func (s *server) line(t *testing.T) string {
	t.Helper()
	if !s.lines.Scan() {
		t.Fatalf("%v ended: %v: %s", s.cmd, s.cmd.Wait(), &s.stderr)
	}
	return s.lines.Text()
}

// await reads until it has seen each of the lines, in any order.
func (s *server) await(t *testing.T, lines ...string) {
	t.Helper()
	for len(lines) > 0 {
		got := s.line(t)
		lines = slices.DeleteFunc(lines, func(line string) bool { return line == got })
	}
}

func (s *server) interrupt(t *testing.T) {
	t.Helper()
	require.NoError(t, s.cmd.Process.Signal(os.Interrupt))
	assert.NoError(t, s.cmd.Wait(), s.cmd)
	assert.Empty(t, s.stderr.String(), s.cmd)
}

func wantOutput(t *testing.T, cmd *exec.Cmd, want []byte) {
	t.Helper()
	got, err := cmd.CombinedOutput()
	assert.NoError(t, err)
	assert.True(t, bytes.Equal(got, want), "%v: %v, and %d bytes: %.200q; want %d bytes: %.40q", cmd, err, len(got), got, len(want), want)
}

func wantFailure(t *testing.T, cmd *exec.Cmd, message string) {
	t.Helper()
	got, _ := cmd.CombinedOutput()
	assert.Equal(t, 1, cmd.ProcessState.ExitCode())
	assert.Contains(t, string(got), message, cmd)
}

func TestHTTPService(t *testing.T) {
	device.Logic(t)
	s := startServer(t, "httpservice", "serve", cmtest.AnyPort(device.Require(t).Addr))
	get := func(path string) *exec.Cmd {
		return command(t, "httpservice", "-rdma", "get", "http://"+s.address+path)
	}
	wantOutput(t, get("/hello/world"), []byte("Hello, world, over RDMA.\n"))
	wantFailure(t, get("/missing"), "404")

	plain, err := http.Get("http://" + s.address + "/hello/world")
	require.NoError(t, err)
	text, err := io.ReadAll(plain.Body)
	require.NoError(t, errors.Join(err, plain.Body.Close()))
	assert.Equal(t, "Hello, world, over TCP.\n", string(text))

	var vars struct {
		Stats       rdmanet.Stats              `json:"rdmanet"`
		Connections []manager.Connection       `json:"rdma_connections"`
		Ports       map[string]uverbs.Counters `json:"rdma_ports"`
	}
	text, err = get("/debug/vars").Output()
	require.NoError(t, errors.Join(err, json.Unmarshal(text, &vars)))
	assert.Equal(t, []uint64{3, 1, 0}, []uint64{vars.Stats.RDMA.Accepted, vars.Stats.TCP.Accepted, vars.Stats.ConnectionsFailed})
	assert.NotZero(t, vars.Stats.Traffic.BytesSent)
	require.NotEmpty(t, vars.Connections)
	assert.Equal(t, s.address, vars.Connections[0].Local)
	assert.Contains(t, vars.Ports, device.Require(t).Name+"/1")
	s.interrupt(t)
}

func TestBlobStore(t *testing.T) {
	device.Logic(t)
	dir, large := t.TempDir(), make([]byte, 2<<20+12345)
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)
	args := []string{"serve", cmtest.AnyPort(device.Require(t).Addr)}
	for name, blob := range map[string][]byte{"large": large, "small": []byte("x"), "empty": nil} {
		args = append(args, filepath.Join(dir, name))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), blob, 0o600))
	}
	s := startServer(t, "blobstore", args...)
	wantOutput(t, command(t, "blobstore", "get", s.address, "large", "empty", "small"), append(large, 'x'))
	wantFailure(t, command(t, "blobstore", "get", s.address, "missing"), "missing: file does not exist")
	s.interrupt(t)
}

// join starts a peer that dials all the others.
func join(t *testing.T, others []*server, silence time.Duration) *server {
	args := []string{"-every", "100ms", "-silence", silence.String(), fmt.Sprint(len(others)), cmtest.AnyPort(device.Require(t).Addr)}
	for _, other := range others {
		args = append(args, other.address)
	}
	return startServer(t, "heartbeat", args...)
}

func TestHeartbeat(t *testing.T) {
	device.Logic(t)
	// Only the first is impatient. The others keep sending to it, so it hears
	// them again even if a slow machine has made it give them up.
	group := []*server{join(t, nil, 500*time.Millisecond)}
	ups := []string{"up 0", "up 1", "up 2", "up 3"}
	for i := 1; i < len(ups); i++ {
		newcomer := join(t, group, time.Hour)
		newcomer.await(t, slices.Clone(ups[:i])...)
		for _, s := range group {
			s.await(t, ups[i])
		}
		group = append(group, newcomer)
	}
	require.NoError(t, group[3].cmd.Process.Kill())
	group[0].await(t, "down 3")
	for _, s := range group[:3] {
		s.interrupt(t)
	}
}
