//go:build amd64 || arm64

package mlx5

import "unsafe"

// errArchitecture is nil where the functions below exist.
var errArchitecture error

// These are assembly because sync/atomic orders memory among CPUs only, and its
// amd64 store also reads the address. The Go scheduler does not preempt assembly,
// so a store and the fence that flushes it run on one thread. A register is a
// uintptr so that no compiled code can read it.

// publish stores value in a doorbell record, after all earlier stores.
//
//go:noescape
func publish(record *uint32, value uint32)

// consume stores value in a doorbell record, after all earlier loads and stores.
//
//go:noescape
func consume(record *uint32, value uint32)

// ringDoorbell publishes value, and then writes doorbell to the register in one
// store.
//
//go:noescape
func ringDoorbell(record *uint32, value uint32, register uintptr, doorbell uint64)

// ringBlueFlame publishes value, and then copies the blocks that hold size bytes
// from offset at of the ring to the register, in ascending order. The ring has
// mask+1 bytes.
//
//go:noescape
func ringBlueFlame(record *uint32, value uint32, register uintptr, ring unsafe.Pointer, at, mask, size uintptr)
