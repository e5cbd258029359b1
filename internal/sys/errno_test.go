package sys_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/sys"
)

func TestUnsupportedNamesThePlatform(t *testing.T) {
	require.ErrorIs(t, sys.ErrUnsupported, errors.ErrUnsupported)
	require.ErrorContains(t, sys.ErrUnsupported, runtime.GOOS+"/"+runtime.GOARCH)
}
