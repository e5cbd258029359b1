package abi

import (
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// ReadEvents may turn to the opener at any moment of Close.
func TestTheOpenerRefusesWorkAfterClose(t *testing.T) {
	cm, err := OpenCM(func() (int, error) { return syscall.Open(os.DevNull, syscall.O_RDWR, 0) })
	require.NoError(t, err)
	work := func() error { return os.ErrPermission }
	assert.ErrorIs(t, cm.onOpener(work), os.ErrPermission)
	require.NoError(t, cm.Close())
	assert.ErrorIs(t, cm.onOpener(work), net.ErrClosed)
}
