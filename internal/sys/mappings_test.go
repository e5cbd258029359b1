package sys

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAFaultIsExplainedByTheMappingThatCausedIt(t *testing.T) {
	short := filepath.Join(t.TempDir(), "short")
	require.NoError(t, os.WriteFile(short, []byte{1}, 0o600))
	maps := `1000-2000 rw-p 00000000 00:00 0 
2000-3000 r--p 00000000 00:00 0 
3000-4000 rw-s 00000000 fe:00 12                         /data/two words
4000-5000 ---p 00000000 00:00 0 
6000-7000 rw-s 00000000 00:01 7                          /memfd:pool (deleted)
7000-8000 rw-p 00000000 fe:00 12                         /data/private
9000-a000 r--s 00000000 fe:00 12                         /data/shared
c000-d000 rw-s 00000000 00:05 4                          /dev/null
100000-200000 rw-p 00000000 fe:00 13                     ` + short + "\n"
	for _, c := range []struct {
		from, to uint64
		write    bool
		says     string
	}{
		{0x1000, 0x2000, true, ""},
		{0x1800, 0x2001, true, "0x2000 is read-only"},
		{0x1800, 0x4000, false, ""},
		{0x3000, 0x3001, true, `"/data/two words", and the kernel does not let a device write to file-backed memory`},
		{0x3000, 0x4001, false, "0x4000 is mapped with no access"},
		{0x3000, 0x4001, true, "0x4000 is mapped with no access"},
		{0x5fff, 0x7000, true, "0x5fff is not mapped"},
		{0x6000, 0x8000, true, ""},
		{0x7000, 0x8001, true, "0x8000 is not mapped"},
		{0x9000, 0xa000, false, "MAP_PRIVATE"},
		{0xb000, 0xc000, false, "0xb000 is not mapped"},
		{0xc000, 0xd000, true, `the device "/dev/null"`},
		{0x100000, 0x101000, true, ""},
		{0x100000, 0x110001, true, "past the end of that file's 1 bytes"},
	} {
		if err := explainFault(maps, c.from, c.to, c.write); c.says == "" {
			assert.NoError(t, err, "%+v", c)
		} else {
			assert.ErrorContains(t, err, c.says)
		}
	}
}
