package rc

import (
	"fmt"
	"os"

	"github.com/purerdma/purerdma/internal/provider"
)

// Join returns one Buffer that consists of the parts, in order, which may be of
// different Regions. An operation gathers its data from them or scatters it over
// them, and the peer sees one message or one stretch of its memory. An endpoint
// takes up to [Config.MaxParts] in one operation, and one for an atomic.
//
// Join allocates; using and slicing its result do not. Empty parts are left out.
func Join(parts ...Buffer) Buffer {
	var whole Buffer
	var flat []Buffer
	for _, b := range parts {
		for part := range b.parts {
			flat = append(flat, part)
			whole.length += part.length
		}
	}
	if len(flat) == 1 {
		return flat[0]
	} else if len(flat) > 1 {
		whole.region = &Region{parts: &flat}
	}
	return whole
}

// parts yields the buffer's stretches of registered memory, none of them empty.
func (b Buffer) parts(yield func(Buffer) bool) {
	if !b.isJoined() {
		_ = b.length > 0 && yield(b)
		return
	}
	skip, left := b.offset, b.length
	for _, part := range *b.region.parts {
		if n := min(part.length-skip, left); n > 0 {
			if !yield(Buffer{part.region, part.offset + skip, n}) {
				return
			}
			left -= n
		}
		skip = max(skip-part.length, 0)
	}
}

func (b Buffer) isJoined() bool { return b.region != nil && b.region.parts != nil }

// checkJoined is checkBuffer for a result of Join.
func (e *Endpoint) checkJoined(b Buffer, forWriting bool) error {
	count := 0
	for part := range b.parts {
		count++
		if err := e.checkBuffer(part, forWriting); err != nil {
			return fmt.Errorf("part %d: %w", count, err)
		}
	}
	if count > e.cfg.MaxParts {
		return fmt.Errorf("the buffer has %d parts, and Config.MaxParts is %d: %w", count, e.cfg.MaxParts, os.ErrInvalid)
	}
	return nil
}

// joinedSGEs returns the SGEs of a result of Join, which hold until the next post.
func (e *Endpoint) joinedSGEs(b Buffer) []provider.SGE {
	first := len(e.sges)
	for part := range b.parts {
		e.sges = append(e.sges, part.sge())
	}
	return e.sges[first:]
}
