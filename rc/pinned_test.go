package rc_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

// docs/mlx5.md gives these figures.
func TestWhatIsPinnedWithTheRingsOfAConnectX(t *testing.T) {
	device.OnlyModel(t, "soft-RoCE pins no ring")
	device.CheckLeaks(t)
	pd := openBareOn(t, device.Require(t)).pd
	group := newGroupOn(t, pd, nil) // which also pins the first page of doorbell records
	prepare := func(cfg *rc.Config) func() (io.Closer, error) {
		return func() (io.Closer, error) { return rc.Prepare(pd, 1, cfg) }
	}
	for _, c := range []struct {
		name  string
		build func() (io.Closer, error)
		kiB   int64
	}{
		{"an endpoint", prepare(nil), 96},
		{"a stream", func() (io.Closer, error) { return rc.PrepareStream(pd, 1, nil) }, 200},
		{"a group", func() (io.Closer, error) { return rc.NewGroup(pd, nil) }, 3612},
		{"a member", prepare(&rc.Config{Group: group}), 8},
		{"a member with SendDepth 9", prepare(&rc.Config{Group: group, SendDepth: 9}), 4},
	} {
		before := must(model.Count()).Total.PinnedBytes
		made, err := c.build()
		require.NoError(t, err)
		assert.Equal(t, c.kiB<<10, must(model.Count()).Total.PinnedBytes-before, c.name)
		require.NoError(t, made.Close())
	}
}
