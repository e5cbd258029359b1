package selftest

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"
)

// Port is what is checked.
type Port struct {
	Device, Driver string
	Firmware       string // empty if the device reports none
	Number         int
	GIDIndex       int
}

// Loopback makes a run of the command between two ends on the port, with the
// manager and the flags. It returns nil only if every payload was verified.
type Loopback func(ctx context.Context, manager string, flags []string) error

// managerRuns holds the flags of the runs that are made with each manager.
var managerRuns = []string{
	"-n 40", "-n 4 -s 64K -e", "-n 40 --ud", "-n 40 --op write", "-n 40 --op read", "-n 40 --op atomic",
	"-n 300 --bw", "-n 300 --bw --op write", "-n 40 --stream", "-n 20 --stream --bw -s 64K", "--connections 8",
}

// maxWrapTime is the most time that the wrap of the 16-bit counters may take.
const maxWrapTime = 5 * time.Second

// CheckPort runs the steps for the verbs, and then those for each manager.
func (s *Suite) CheckPort(ctx context.Context, port Port, managers []string, loopback Loopback) []Result {
	groups := verbGroups(port, min(maxWrapTime, s.stepLimit/2))
	for _, manager := range managers {
		var steps group
		for _, flags := range managerRuns {
			run := func(ctx context.Context) error { return loopback(ctx, manager, strings.Fields(flags)) }
			steps = append(steps, step{fmt.Sprintf("--cm %s %s", manager, flags), run})
		}
		groups = append(groups, steps)
	}
	s.printf("%s port %d, driver %s, firmware %s:\n", port.Device, port.Number, port.Driver, cmp.Or(port.Firmware, "none"))
	return s.run(ctx, groups)
}
