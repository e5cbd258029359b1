package examples_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestTheREADMEShowsTheProgramThatIsRun(t *testing.T) {
	device.Pure(t)
	readme, err := os.ReadFile("../README.md")
	require.NoError(t, err)
	program, err := os.ReadFile("hello/main.go")
	require.NoError(t, err)
	_, block, found := strings.Cut(string(readme), "```go\n")
	block, _, _ = strings.Cut(block, "```")
	assert.True(t, found, "the README's program is not part of hello/main.go:\n%s", block)
	assert.Contains(t, block, "func main")
	assert.Contains(t, string(program), block)
}

func TestHello(t *testing.T) {
	device.CheckLeaks(t)
	device.RequireIsolated(t) // it takes a fixed port
	out, err := exec.CommandContext(cmtest.Context(t), programs["hello"]).CombinedOutput()
	// The transport depends on whether RDMA is ready within the fall-back time. The tests
	// of package rdmanet, which can set that time, check the choice.
	assert.Regexp(t, `^hello \(RDMA: (true|false)\)\n$`, string(out))
	assert.NoError(t, err)
}
