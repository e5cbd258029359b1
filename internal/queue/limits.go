package queue

import (
	"cmp"
	"fmt"
	"os"
)

// InRange refuses a configuration's field that is outside [low, high].
func InRange[T cmp.Ordered](field string, value, low, high T) error {
	if value < low || value > high {
		return fmt.Errorf("%s is %v, and must be from %v to %v: %w", field, value, low, high, os.ErrInvalid)
	}
	return nil
}

// CheckMTU refuses a uverbs.MTU that is not valid.
func CheckMTU(mtu interface{ IsValid() bool }) error {
	if !mtu.IsValid() {
		return fmt.Errorf("MTU %d is not 256, 512, 1024, 2048 or 4096: %w", mtu, os.ErrInvalid)
	}
	return nil
}
