package examples_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestTheREADMEShowsTheProgramThatIsRun(t *testing.T) {
	readme, err := os.ReadFile("../README.md")
	cmtest.Check(t, err)
	program, err := os.ReadFile("hello/main.go")
	cmtest.Check(t, err)
	_, block, found := strings.Cut(string(readme), "```go\n")
	block, _, _ = strings.Cut(block, "```")
	if !found || !strings.Contains(block, "func main") || !strings.Contains(string(program), block) {
		t.Errorf("the README's program is not part of hello/main.go:\n%s", block)
	}
}

func TestHello(t *testing.T) {
	rxe.CheckLeaks(t)
	rxe.RequireGuest(t) // it opens the only device, and a fixed port
	out, err := exec.CommandContext(cmtest.Context(t), programs["hello"]).CombinedOutput()
	if string(out) != "hello over RDMA\n" || err != nil {
		t.Errorf("it printed %q, and ended with %v", out, err)
	}
}
