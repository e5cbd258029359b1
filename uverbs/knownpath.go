package uverbs

import (
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/abi"
)

// The kernel takes seconds to give up on a neighbour that it has known.
const knownFor = 50 * time.Millisecond

// knownPath is the path that the kernel resolved last. It is a hint for a burst
// of connections to one host: if it is wrong, one P waits for the kernel.
type knownPath struct {
	mu   sync.Mutex
	to   abi.QPDest
	when time.Time
}

func (p *knownPath) remember(to *abi.QPDest, when time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.to, p.when = *to, when
}

func (p *knownPath) covers(to *abi.QPDest, now time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.to.DGID == to.DGID && p.to.Port == to.Port && p.to.SGIDIndex == to.SGIDIndex && now.Sub(p.when) < knownFor
}
