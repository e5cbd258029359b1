package provider

import "unsafe"

// Sends returns requests as a provider takes them, without a copy. T must be
// Send or have its layout, with pointers to structs that start with AH, MW and
// MR; a test of package uverbs holds its types to that.
//
// The result hides requests from escape analysis, which would otherwise move
// them and their data to the heap at the call through an interface. So it must
// not be kept.
func Sends[T any](requests []T) []Send { return view[Send](requests) }

// Recvs is Sends for receives.
func Recvs[T any](requests []T) []Recv { return view[Recv](requests) }

// Completions is Sends for the destination of a poll.
func Completions[T any](dst []T) []Completion { return view[Completion](dst) }

// view has no call between the two forms of the address, so no stack can move
// there. It writes the slice header word by word: unsafe.Slice would check the
// length, and a copy of the whole header stalls on the stores that made it.
func view[To, From any](s []From) (to []To) {
	header := (*[3]uintptr)(unsafe.Pointer(&to))
	header[0], header[1], header[2] = uintptr(unsafe.Pointer(unsafe.SliceData(s))), uintptr(len(s)), uintptr(len(s))
	return to
}
