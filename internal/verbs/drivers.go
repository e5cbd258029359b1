package verbs

import (
	"errors"
	"fmt"
	"strings"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/provider/mlx5"
	"github.com/purerdma/purerdma/internal/provider/rxe"
)

// Drivers lists the providers.
var Drivers = []provider.Driver{mlx5.Driver, rxe.Driver}

// The advice for a host that has no device of its own.
const (
	LoadSoftDriver = rxe.LoadAdvice
	AddSoftDevice  = rxe.AddAdvice
)

// ProviderFor returns a driver's provider, or an error that wraps
// [errors.ErrUnsupported].
func ProviderFor(id abi.DriverID) (provider.Open, error) {
	if id == abi.DriverUnknown {
		return nil, fmt.Errorf("%w: the device's driver cannot be learnt; allow RDMA netlink or the RDMA "+
			"ioctl, or mount /sys", errors.ErrUnsupported)
	}
	var known []string
	for _, driver := range Drivers {
		if driver.ID == id {
			return driver.Open, driver.Unsupported
		}
		known = append(known, fmt.Sprintf("%v (%s)", driver.ID, driver.Devices))
	}
	return nil, fmt.Errorf("%w: purerdma has no provider for the driver %v, so it cannot move data "+
		"through this device; it has one for %s", errors.ErrUnsupported, id, strings.Join(known, " and "))
}
