package main_test

import (
	"os/exec"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSharedGuestBootsAgainOnlyAfterAFailure(t *testing.T) {
	requireImage(t)
	dir, goCommand := scratchModule(t)
	expect(t, goCommand("test", "-c", "./shared"), 0)
	cmd := exec.Command(rxeGuest, "share", "sh", "-c", `
		for word in first second fail last; do
			echo $word >word
			./shared.test
			echo "status $?"
		done
		exit 42`)
	cmd.Dir = dir
	out := expect(t, cmd, 42)

	var boots, results []string
	for _, match := range regexp.MustCompile(`(?s)boot (\S+) read (\w+).*?status (\d+)`).FindAllStringSubmatch(out, -1) {
		boots, results = append(boots, match[1]), append(results, match[2]+" "+match[3])
	}
	require.Equal(t, []string{"first 0", "second 0", "fail 1", "last 0"}, results, "each run sees the host's file as it is then:\n%s", out)
	assert.Equal(t, []string{boots[0], boots[0]}, boots[1:3])
	assert.NotEqual(t, boots[0], boots[3])
}
