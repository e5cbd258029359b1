package mlx5_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sort"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	bugVariable = "PLANTED_BUG"
	staleArming = "the arming's sequence number stays zero"
)

// A bug replaces some text of the provider. In wrong, BUG is a bool that holds while
// the bug is on, and when(BUG, a, b) is a if it is on and else b.
type bug struct {
	name, file, right, wrong string
	// differs is what the first line that differs starts with.
	differs string
}

// The device accepts most of these, so that only the comparison shows them.
var bugs = []bug{
	{
		"no fence after a bind", "send.go",
		"flags |= fence", "flags |= when(BUG, 0, fence)", "register|send",
	},
	{
		"an atomic's operands are swapped", "send.go",
		"r.Operand, compare)", "when(BUG, compare, r.Operand), when(BUG, r.Operand, compare))", "register|send",
	},
	{
		"inline data does not wrap", "send.go",
		"if n < len(data) {", "if n < len(data) && !BUG {", "register|send",
	},
	{
		"BlueFlame stays in one half", "send.go",
		"reg.address ^= reg.half", "reg.address ^= when(BUG, 0, reg.half)", "register",
	},
	{
		"a short receive has no last segment", "segment.go",
		"\tif at < room {\n", "\tif at < room && !BUG {\n", "recv|srq",
	},
	{
		"a datagram has no traffic class", "ah.go",
		"= attr.TrafficClass,", "= when(BUG, 0, attr.TrafficClass),", "register|send",
	},
	{
		staleArming, "cq.go",
		"events&3<<", "when(BUG, 0, events)&3<<", "register",
	},
	{
		"a QP asks for scatter-to-CQE", "qp.go",
		"= qpFlagUARPage,", "= qpFlagUARPage|when[uint32](BUG, 2, 0),", "CREATE_QP",
	},
	{
		"immediate data keeps the device's byte order", "poll.go",
		"provider.HasImm, be32(e.Imm)", "provider.HasImm, when(BUG, e.Imm, be32(e.Imm))", "answer",
	},
	{
		"a reset keeps the receive record", "qp.go",
		"publish(q.recv.record, 0)", "publish(q.recv.record, when(BUG, *q.recv.record, 0))", "record|answer|end",
	},
}

// buildWithBugs builds this package with every bug in the provider, each behind a
// value of bugVariable. The sources stay as they are.
func buildWithBugs(t *testing.T) (binary string) {
	t.Helper()
	provider, err := filepath.Abs("../../internal/provider/mlx5")
	require.NoError(t, err)
	sources := map[string]string{"planted.go": fmt.Sprintf(`package mlx5
		import "os"
		var planted = os.Getenv(%q)
		func when[T any](on bool, a, b T) T { if on { return a }; return b }`, bugVariable)}
	for _, b := range bugs {
		if sources[b.file] == "" {
			text, err := os.ReadFile(filepath.Join(provider, b.file))
			require.NoError(t, err)
			sources[b.file] = string(text)
		}
		require.Equal(t, 1, strings.Count(sources[b.file], b.right), "the places for the bug %q", b.name)
		wrong := strings.ReplaceAll(b.wrong, "BUG", fmt.Sprintf("(planted == %q)", b.name))
		sources[b.file] = strings.Replace(sources[b.file], b.right, wrong, 1)
	}
	dir, replace := t.TempDir(), map[string]string{}
	for name, text := range sources {
		replace[filepath.Join(provider, name)] = filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": replace})
	require.NoError(t, err)
	overlayFile, binary := filepath.Join(dir, "overlay.json"), filepath.Join(dir, "planted.test")
	require.NoError(t, os.WriteFile(overlayFile, overlay, 0o600))
	output, err := exec.Command("go", "test", "-c", "-vet=off", "-ldflags=-s", "-overlay", overlayFile, "-o", binary).CombinedOutput()
	require.NoError(t, err, string(output))
	return binary
}

func TestTheComparisonFindsPlantedBugs(t *testing.T) {
	t.Parallel()
	plan := plan{Seed: 4, Rounds: fewRounds}
	libmlx5 := roce.reference(t, plan)
	require.Subset(t, covered(libmlx5), []string{"inline data across the end", "opcode 0x11", "arming 1"})
	reference := roce.canonical(libmlx5)
	binary := buildWithBugs(t)
	difference := func(t *testing.T, name string) string {
		interpreter, plan := roce.provider(binary, bugVariable+"="+name), plan
		if name == staleArming {
			// The device ignores the second arming, so the step after it would wait for answerTimeout.
			plan.Steps = sort.Search(len(libmlx5.Steps), func(n int) bool {
				return slices.Contains(covered(transcript{Steps: libmlx5.Steps[:n]}), "arming 1")
			})
		}
		return reference.difference(roce.canonical(roce.run(t, plan, interpreter, interpreter)))
	}
	require.Empty(t, difference(t, "none"))
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			t.Parallel()
			assert.Regexp(t, "\nprovider: ("+b.differs+")", difference(t, b.name))
		})
	}
}
