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

func TestEveryRowRuns(t *testing.T) {
	if err := compile(filepath.Join(t.TempDir(), "libmlx5")); err != nil {
		testenv.Lack(t, err.Error())
	}
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := model.Command(modelConfig, self, "-time", "0")
	output, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() == model.ExitUnsupported {
		testenv.Lack(t, string(output))
	}
	require.NoError(t, err, string(output))
	const time, ratio = ` \d+\.\d ns \|`, ` \d+\.\d\dx \(.*\) \|`
	for _, r := range rows {
		start := `(?m)^\| ` + regexp.QuoteMeta(r.work) + ` \|`
		assert.Regexp(t, start+time+time+ratio+"$", string(output))
		assert.Regexp(t, start+ratio+ratio+"$", string(output))
	}
}
