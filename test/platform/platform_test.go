// Package platform_test checks what Open does on the platform that it is built for. `make cross`
// runs it as a 32-bit program.
package platform_test

import (
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/uverbs"
)

func errorOf[T any](_ T, err error) error { return err }

func TestOpenIsUnsupportedOnlyOffLittleEndian64BitLinux(t *testing.T) {
	supported := runtime.GOOS == "linux" &&
		slices.Contains([]string{"amd64", "arm64", "loong64", "mips64le", "ppc64le", "riscv64"}, runtime.GOARCH)
	const device = "no-such-device"
	results := map[string]error{
		"uverbs.Open": errorOf(uverbs.Open(device, nil)),
		"scm.Open":    errorOf(scm.Open(device, nil)),
		"ucm.Open":    errorOf(ucm.Open(device, nil)),
		"cma.Open":    errorOf(cma.Open(device, nil)),
	}
	if !supported {
		results["uverbs.Devices"] = errorOf(uverbs.Devices())
		results["scm.OpenFor"] = errorOf(scm.OpenFor(t.Context(), "127.0.0.1:1", nil))
		results["cma.OpenFor"] = errorOf(cma.OpenFor(t.Context(), "127.0.0.1:1", nil))
	}
	for call, err := range results {
		require.Error(t, err, call)
		if supported {
			assert.NotErrorIs(t, err, errors.ErrUnsupported, call)
			continue
		}
		assert.ErrorIs(t, err, errors.ErrUnsupported, call)
		assert.ErrorIs(t, err, uverbs.ErrUnavailable, call)
		assert.ErrorContains(t, err, runtime.GOOS+"/"+runtime.GOARCH, call)
	}
}
