//go:build !linux

package sys

// MapForDevice fails with [ErrUnsupported].
func MapForDevice(int) ([]byte, error) { return nil, ErrUnsupported }

// MapRegisters fails with [ErrUnsupported].
func MapRegisters(int, uint64, int) ([]byte, error) { return nil, ErrUnsupported }
