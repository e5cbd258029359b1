package queue

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/purerdma/purerdma/internal/provider"
)

func TestStagedCopiesStayIntactAndTheirRoomComesBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const inline = 2
		staging := Memory{Bytes: make([]byte, rapid.IntRange(inline+1, 200).Draw(t, "size")), Addr: 512}
		var q Sends[[]byte] // the note is what a staged request must carry
		q.Init(rapid.IntRange(1, 8).Draw(t, "depth"), inline, staging)
		t.Repeat(map[string]func(*rapid.T){
			"enter": func(t *rapid.T) {
				n := rapid.OneOf(rapid.IntRange(0, inline), rapid.IntRange(0, len(staging.Bytes))).Draw(t, "n")
				if q.Room() == 0 || !q.CanCopy(n) {
					t.Skip()
				}
				data := bytes.Repeat([]byte{byte(q.Posted + 1)}, n)
				r := provider.Send{Inline: data}
				note := q.Enter(&r, provider.SGE{})
				require.Equal(t, q.Posted, r.ID)
				require.Equal(t, n > inline, len(r.SGEs) == 1 && r.Inline == nil)
				*note = nil
				if n > inline {
					*note = data
				}
			},
			"complete": func(t *rapid.T) {
				if q.Idle() {
					t.Skip()
				}
				q.Complete(rapid.Uint64Range(q.Completed+1, q.Posted).Draw(t, "id"))
			},
			"": func(t *rapid.T) {
				staged := false
				for id := q.Completed + 1; id <= q.Posted; id++ {
					if want := *q.Note(id); want != nil {
						require.Equal(t, want, staging.At(q.slot(id).sge[0]))
						staged = true
					}
				}
				require.True(t, staged || q.CanCopy(len(staging.Bytes)), "the ring is not all free")
				require.Equal(t, q.Depth, q.Room()+int(q.Posted-q.Completed))
			},
		})
	})
}
