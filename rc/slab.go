package rc

import (
	"slices"

	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	// A slab stays pinned until the last of its pieces is back, so these also bound
	// what one endpoint can keep pinned beyond its own buffers.
	maxSlabSize   = 1 << 20
	maxSlabPieces = 8

	pieceAlignment = 64 // a cache line
)

// slab is one registration that is cut into pieces of one size. No peer can reach it.
type slab struct {
	mr     *uverbs.MR
	size   int // of a piece
	pieces int
	free   []int // the offsets of the pieces that no endpoint has, which hold zeros
}

// piece is the buffers of one endpoint.
type piece struct {
	slab   *slab
	offset int
}

func pieceSize(size int64) int64 { return (size + pieceAlignment - 1) &^ (pieceAlignment - 1) }

// newSlab registers as many pieces of size bytes as fit in room, and at least one.
// It returns the first.
func newSlab(pd *uverbs.PD, size, room int64) (piece, error) {
	size = pieceSize(size)
	pieces := min(max(room/size, 1), maxSlabPieces)
	bytes, err := queue.NewSlab(pieces * size)
	if err != nil {
		return piece{}, err
	}
	mr, err := pd.Register(bytes, uverbs.AccessLocalWrite)
	if err != nil {
		return piece{}, err
	}
	s := &slab{mr: mr, size: int(size), pieces: int(pieces)}
	for i := range s.pieces {
		s.free = append(s.free, i*s.size)
	}
	return s.take(), nil
}

func (s *slab) take() piece {
	last := len(s.free) - 1
	taken := piece{s, s.free[last]}
	s.free = s.free[:last]
	return taken
}

func (s *slab) unused() bool { return len(s.free) == s.pieces }

func (p piece) memory() queue.Memory {
	mr := p.slab.mr
	return queue.Memory{Bytes: mr.Bytes()[p.offset:][:p.slab.size], Addr: mr.Addr() + uint64(p.offset), LKey: mr.LKey()}
}

// slabs holds the slabs that have a free piece. It makes no kernel call.
type slabs struct {
	bySize      map[int][]*slab
	unusedBytes int // of the slabs that have no other
}

// take returns a free piece for size bytes, if there is one.
func (ss *slabs) take(size int64) (_ piece, found bool) {
	list := ss.bySize[int(pieceSize(min(size, maxSlabSize+1)))]
	if len(list) == 0 {
		return piece{}, false
	}
	s := list[len(list)-1]
	if s.unused() {
		ss.unusedBytes -= s.mr.Len()
	}
	if len(s.free) == 1 {
		ss.remove(s)
	}
	return s.take(), true
}

// put takes a piece back. It reports that the slab must be closed if that is now
// unused, and the unused ones would have more than keep bytes.
func (ss *slabs) put(p piece, keep int) (surplus bool) {
	s := p.slab
	s.free = append(s.free, p.offset)
	if len(s.free) == 1 {
		ss.list(s)
	}
	if !s.unused() {
		return false
	}
	if s.size > maxSlabSize || ss.unusedBytes+s.mr.Len() > keep {
		ss.remove(s)
		return true
	}
	ss.unusedBytes += s.mr.Len()
	return false
}

// takeUnused removes the slabs that no endpoint has a piece of.
func (ss *slabs) takeUnused() (unused []*slab) {
	for _, list := range ss.bySize {
		for _, s := range list {
			if s.unused() {
				unused = append(unused, s)
			}
		}
	}
	for _, s := range unused {
		ss.remove(s)
	}
	ss.unusedBytes = 0
	return unused
}

func (ss *slabs) list(s *slab) {
	if ss.bySize == nil {
		ss.bySize = map[int][]*slab{}
	}
	ss.bySize[s.size] = append(ss.bySize[s.size], s)
}

func (ss *slabs) remove(s *slab) {
	list := slices.DeleteFunc(ss.bySize[s.size], func(other *slab) bool { return other == s })
	ss.bySize[s.size] = list
	if len(list) == 0 {
		delete(ss.bySize, s.size)
	}
}
