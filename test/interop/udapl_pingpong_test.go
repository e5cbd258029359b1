package interop_test

import (
	"encoding/json"
	"net"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

var pingpong = cmtest.BuildProgram("cmd/scm-pingpong")

func startPingpong(t *testing.T, link device.Link, args ...string) *device.Process {
	t.Helper()
	command := []string{pingpong, "--json", "-d", link.Name}
	return device.Start(t, "exec", append(command, args...)...)
}

// checkPingpongEnd waits for a run that went well, and returns whether it
// says that it verified the payloads.
func checkPingpongEnd(t *testing.T, p *device.Process, iterations int) bool {
	t.Helper()
	require.Zero(t, p.Wait())
	var result struct {
		Iters    int
		Verified bool
	}
	require.NoError(t, json.NewDecoder(p).Decode(&result))
	assert.Equal(t, iterations, result.Iters)
	return result.Verified
}

func TestPingpongEchoesToUDAPL(t *testing.T) {
	device.OneKernel(t, "it tests the handshake")
	link := device.Require(t)
	device.CheckLeaks(t)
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
	device.OneKernel(t, "it tests the handshake")
	link := device.Require(t)
	device.CheckLeaks(t)
	const defaultIterations = 1000
	p := startDatpeer(t)
	client := startPingpong(t, link, "-g", "0", "--timeout", cmtest.Patience.String(), p.listen())

	p.do("rc")
	p.ask("request", "rc")
	p.do("accept")
	p.ask("event", "established")
	assert.Equal(t, strconv.Itoa(defaultIterations), p.do("echo"))
	p.ask("event", "disconnected")
	assert.True(t, checkPingpongEnd(t, client, defaultIterations), "scm-pingpong did not verify the echoes")
}
