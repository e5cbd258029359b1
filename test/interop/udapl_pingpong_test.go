package interop_test

import (
	"encoding/json"
	"net"
	"strconv"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

var pingpong = cmtest.BuildProgram("cmd/scm-pingpong")

func startPingpong(t *testing.T, link rxe.Link, args ...string) *rxe.Process {
	t.Helper()
	command := []string{pingpong, "--json", "-d", link.Name}
	return rxe.Start(t, "exec", append(command, args...)...)
}

// checkPingpongEnd waits for a run that went well, and returns whether it
// says that it verified the payloads.
func checkPingpongEnd(t *testing.T, p *rxe.Process, iterations int) bool {
	t.Helper()
	if status := p.Wait(); status != 0 {
		t.Fatalf("scm-pingpong ended with status %d", status)
	}
	var result struct {
		Iters    int
		Verified bool
	}
	cmtest.Check(t, json.NewDecoder(p).Decode(&result))
	if result.Iters != iterations {
		t.Errorf("scm-pingpong counted %d iterations, want %d", result.Iters, iterations)
	}
	return result.Verified
}

func TestPingpongEchoesToUDAPL(t *testing.T) {
	link := rxe.Require(t)
	rxe.CheckLeaks(t)
	const port = "24000"
	p, server := startDatpeer(t), startPingpong(t, link, "-p", port)
	cmtest.Eventually(t, "scm-pingpong listens", func() bool { return strings.Contains(server.Stderr(), "listening on") })

	p.connect("rc", net.JoinHostPort(link.Addr.String(), port), nil)
	p.ask("event", "established")
	sizes := []int{0, 1, 64, 4096}
	for i, size := range sizes {
		message := counting(byte(i), size)
		p.do("send %x", message)
		checkBytes(t, "the echo", p.ask("receive", "message"), message)
	}
	p.do("disconnect")
	p.ask("event", "disconnected")
	checkPingpongEnd(t, server, len(sizes))
}

func TestUDAPLEchoesToPingpong(t *testing.T) {
	link := rxe.Require(t)
	rxe.CheckLeaks(t)
	const defaultIterations = 1000
	p := startDatpeer(t)
	client := startPingpong(t, link, "-g", "0", "--timeout", cmtest.Patience.String(), p.listen())

	p.do("rc")
	p.ask("request", "rc")
	p.do("accept")
	p.ask("event", "established")
	if got := p.do("echo"); got != strconv.Itoa(defaultIterations) {
		t.Errorf("uDAPL echoed %s messages, want %d", got, defaultIterations)
	}
	p.ask("event", "disconnected")
	if !checkPingpongEnd(t, client, defaultIterations) {
		t.Error("scm-pingpong did not verify the echoes")
	}
}
