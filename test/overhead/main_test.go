package main

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/fixture/testenv"
)

// Under the model this binary is the benchmark.
func TestMain(m *testing.M) {
	if model.Inside() {
		main()
		return
	}
	m.Run()
}

func oneRound(t *testing.T, flags ...string) string {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := model.Command(modelConfig, self, append(flags, "-time", "0")...)
	output, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() == model.ExitUnsupported {
		testenv.Lack(t, string(output))
	}
	require.NoError(t, err, string(output))
	return string(output)
}

func TestEveryRowOfGroupsRuns(t *testing.T) {
	output := oneRound(t, "-members", "200")
	for _, server := range []string{"One goroutine and a group", "A goroutine each", "The same with `WaitSleep`"} {
		assert.Regexp(t, `(?m)^\| `+server+` \| [1-9]\d* \| \d+\.\d\dx \(.*\) \|$`, output)
	}
	for _, members := range []string{"2", "20", "200"} {
		assert.Regexp(t, `(?m)^\| `+members+` \| \d+ ns \| \d+ ns \|$`, output)
	}
}

func TestEveryRowRuns(t *testing.T) {
	if err := compile(filepath.Join(t.TempDir(), "libmlx5")); err != nil {
		testenv.Lack(t, err.Error())
	}
	output := oneRound(t)
	const time, ratio = ` \d+\.\d ns \|`, ` \d+\.\d\dx \(.*\) \|`
	for _, r := range rows {
		start := `(?m)^\| ` + regexp.QuoteMeta(r.work) + ` \|`
		assert.Regexp(t, start+time+time+ratio+"$", output)
		assert.Regexp(t, start+ratio+ratio+"$", output)
	}
}
