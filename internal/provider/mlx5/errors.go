package mlx5

import (
	"fmt"
	"os"

	"github.com/purerdma/purerdma/internal/sys"
)

// invalid describes an argument that this device does not take.
func invalid(format string, args ...any) error { return sys.Invalid(format, args...) }

// explainPin adds the limit on pinned memory to the error of a command that pins
// a ring, and perhaps a page of records. The kernel says EPERM for a limit of zero,
// and ENOMEM for any other.
func explainPin(err error, ring piece) error {
	if err != sys.ENOMEM && err != sys.EPERM {
		return err
	}
	shortage := sys.MemlockShortage(int64(len(ring.bytes)+os.Getpagesize()), 0)
	if shortage == nil {
		return err
	}
	return fmt.Errorf("%w: this device's queues are pinned memory: %w", err, shortage)
}
