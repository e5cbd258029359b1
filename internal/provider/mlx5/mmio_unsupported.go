//go:build !amd64 && !arm64

package mlx5

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"
)

var errArchitecture = fmt.Errorf("%w: the mlx5 provider has memory barriers for amd64 and arm64, and this is %s",
	errors.ErrUnsupported, runtime.GOARCH)

// No device is opened here, so no queue exists to call these.

func publish(*uint32, uint32)                                                           {}
func acquire()                                                                          {}
func consume(*uint32, uint32)                                                           {}
func ringDoorbell(*uint32, uint32, uintptr, uint64)                                     {}
func ringBlueFlame(*uint32, uint32, uintptr, unsafe.Pointer, uintptr, uintptr, uintptr) {}
