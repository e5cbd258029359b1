package abi

import "unsafe"

// Bytes returns the memory of *p. T must hold no pointers.
func Bytes[T any](p *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
}

// sliceBytes returns the memory of s. T must hold no pointers.
func sliceBytes[T any](s []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(element)))
}

// Address returns the address of b's first byte. It stays true only while b is
// pinned or lies outside Go's heap and stacks.
func Address(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}
