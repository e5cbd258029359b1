// Package release_test runs an earlier release's scm-pingpong against today's, which holds the wire
// formats and the flags to what was released.
package release_test

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

const (
	release = "0ed3243"
	// releasedEnv holds the path of the release's program, if the checkout has its sources.
	releasedEnv = "PURERDMA_BUILT_RELEASE"
)

// The managers and modes that the release had. The sizes take several packets.
var (
	managers = []string{"scm", "cma"}
	modes    = []string{
		"--op send", "--op send -s 10K", "--op write -s 10K", "--op read -s 10K", "--op atomic",
		"--bw --op send -s 10K", "--bw --op write -s 10K", "--bw --op read -s 10K", "--bw --op atomic",
		"--ud", "--stream", "--stream --bw -s 100K", "--connections 5", "--events",
	}
)

var today string

func TestMain(m *testing.M) {
	device.RegisterRole("exec", func(_ device.Link, args []string) error { return syscall.Exec(args[0], args, os.Environ()) })
	flag.Parse()
	if !device.Full() {
		m.Run()
		return
	}
	today = cmtest.BuildProgram("cmd/scm-pingpong")
	if !rxe.InGuest() && os.Getenv(releasedEnv) == "" {
		if err := buildRelease(); err != nil {
			fmt.Fprintf(os.Stderr, "building release %s: %v\n", release, err)
			os.Exit(1)
		}
	}
	rxe.Main(m)
}

// buildRelease works beside the test binary, where go test cleans up. It does nothing where there is
// no history, as in a shallow checkout or an archive.
func buildRelease() error {
	shallow, _ := exec.Command("git", "rev-parse", "--is-shallow-repository").Output()
	if string(shallow) != "false\n" {
		return nil
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	dir := self + ".release"
	out, err := exec.Command("sh", "-ec", `mkdir -p "$1"; git -C ../.. archive -o "$1/tar" "$0"; cd "$1"; tar -xf tar
		GOWORK=off CGO_ENABLED=0 go build -buildvcs=false ./cmd/scm-pingpong`, release, dir).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return os.Setenv(releasedEnv, filepath.Join(dir, "scm-pingpong"))
}

func TestReleaseAndTodayServeEachOther(t *testing.T) {
	device.OnlyFull(t, "it builds the release")
	released := os.Getenv(releasedEnv)
	if released == "" {
		t.Skip("needs a git checkout with the history, for the sources of " + release)
	}
	link := rxe.Require(t)
	for _, roles := range []struct{ name, server, client string }{{"release serves", released, today}, {"today serves", today, released}} {
		for _, manager := range managers {
			t.Run(roles.name+"/"+manager, func(t *testing.T) {
				common := []string{"--cm", manager, "-d", link.Name, "--timeout", "2m"}
				server := device.Start(t, "exec", append([]string{roles.server, "--keep", "-p", "0"}, common...)...)
				var port []string
				cmtest.Eventually(t, "the server listens", func() bool {
					port = regexp.MustCompile(`listening on \S*:(\d+) `).FindStringSubmatch(server.Stderr())
					return port != nil
				})
				for _, mode := range modes {
					t.Run(mode, func(t *testing.T) {
						runClient(t, roles.client, append(common, "-p", port[1], link.Addr.String()), mode)
					})
				}
				cmtest.Eventually(t, "the server has reported each client", func() bool {
					return t.Failed() || strings.Count(server.Stderr(), "\n") > len(modes)
				})
				server.Signal(syscall.SIGINT)
				assert.Zero(t, server.Wait())
				assert.GreaterOrEqual(t, strings.Count(server.Stderr(), ": served "), len(modes))
				for _, line := range strings.Split(strings.TrimSpace(server.Stderr()), "\n")[1:] {
					assert.Contains(t, line, ": served ")
				}
			})
		}
	}
}

func runClient(t *testing.T, program string, args []string, mode string) {
	cmd := exec.CommandContext(cmtest.Context(t), program, append(args, strings.Fields("--json "+mode)...)...)
	iterations := 5
	if !strings.Contains(mode, "--connections") {
		iterations = 40
		cmd.Args = append(cmd.Args, "-n", fmt.Sprint(iterations))
	}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s", &stderr)
	var result struct {
		Iters    int
		Verified bool
	}
	require.NoError(t, json.Unmarshal(out, &result))
	assert.True(t, result.Verified, "%s", out)
	assert.Equal(t, iterations, result.Iters, "%s", out)
}
