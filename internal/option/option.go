// Package option checks the fields of the configuration structs. Its errors
// name the field and wrap os.ErrInvalid.
package option

import (
	"cmp"
	"fmt"
	"os"

	"github.com/purerdma/purerdma/uverbs"
)

// InRange refuses a value outside [low, high].
func InRange[T cmp.Ordered](name string, value, low, high T) error {
	if value < low || value > high {
		return fmt.Errorf("%s is %v, and must be from %v to %v: %w", name, value, low, high, os.ErrInvalid)
	}
	return nil
}

// Wait refuses a mode that an endpoint cannot wait in.
func Wait(mode uverbs.WaitMode) error {
	return InRange("Wait", mode, uverbs.WaitAuto, uverbs.WaitSleep)
}

// MTU refuses a size that RDMA does not have.
func MTU(mtu uverbs.MTU) error {
	if !mtu.IsValid() {
		return fmt.Errorf("MTU %d is not 256, 512, 1024, 2048 or 4096: %w", mtu, os.ErrInvalid)
	}
	return nil
}
