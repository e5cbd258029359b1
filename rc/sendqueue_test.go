package rc

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/purerdma/purerdma/uverbs"
)

func TestStagedCopiesNeverOverlapAndTheirRoomComesBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const base = 512
		size := rapid.IntRange(1, 200).Draw(t, "size")
		var q sendQueue
		q.init(rapid.IntRange(1, 8).Draw(t, "depth"), Buffer{}, Buffer{offset: base, length: size})
		var inFlight []Buffer // the oldest first; empty for an inline operation
		enter := func(piece Buffer) {
			q.enter(new(uverbs.SendRequest), piece)
			inFlight = append(inFlight, piece)
		}
		t.Repeat(map[string]func(*rapid.T){
			"stage": func(t *rapid.T) {
				if q.room() == 0 || q.staging.largest() == 0 {
					t.Skip()
				}
				n := rapid.IntRange(1, q.staging.largest()).Draw(t, "n")
				piece := q.staging.take(n)
				if piece.length != n || piece.offset < base || piece.offset+n > base+size {
					t.Fatalf("%+v is outside the ring", piece)
				}
				for _, held := range inFlight {
					if piece.offset < held.offset+held.length && held.offset < piece.offset+n {
						t.Fatalf("%+v overlaps %+v", piece, held)
					}
				}
				enter(piece)
			},
			"inline": func(t *rapid.T) {
				if q.room() == 0 {
					t.Skip()
				}
				enter(Buffer{})
			},
			"complete": func(t *rapid.T) {
				if q.idle() {
					t.Skip()
				}
				n := rapid.IntRange(1, len(inFlight)).Draw(t, "n")
				q.complete(&uverbs.Completion{ID: q.completed + uint64(n)})
				inFlight = inFlight[n:]
			},
			"": func(t *rapid.T) {
				held := 0
				for _, piece := range inFlight {
					held += piece.length
				}
				if held == 0 && q.staging.largest() != size || q.room() != len(q.slots)-len(inFlight) {
					t.Fatalf("with %v in flight there is room for %d operations and %d bytes", inFlight, q.room(), q.staging.largest())
				}
			},
		})
	})
}

func TestAFailedCompletionVouchesOnlyForWhatCameBeforeIt(t *testing.T) {
	var q sendQueue
	q.init(8, Buffer{}, Buffer{})
	for range 5 {
		q.enter(new(uverbs.SendRequest), Buffer{})
	}
	q.complete(&uverbs.Completion{ID: 3, Status: uverbs.StatusRemoteAccess})
	q.complete(&uverbs.Completion{ID: 5, Status: uverbs.StatusFlushed})
	if q.completed != 2 {
		t.Fatalf("%d operations count as done, want 2", q.completed)
	}
}

func TestAckTimeoutRoundsUp(t *testing.T) {
	for d, want := range map[time.Duration]uint8{
		time.Microsecond: 1, 8192: 1, 8193: 2, 268 * time.Millisecond: 16, 269 * time.Millisecond: 17, time.Hour: 30,
	} {
		if got := timeoutCode(d); got != want {
			t.Errorf("%v has code %d, want %d", d, got, want)
		}
	}
}
