package stream

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// These bounds keep every index into the rings, and every credit, in range.
func TestNoFramesTakeAStreamOutOfBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = MinRing
		f := Flow{Ring: make([]byte, size)}
		f.Start(Hello{Frames: minFrames, Size: size})
		t.Repeat(map[string]func(*rapid.T){
			"accept": func(t *rapid.T) {
				plausible := rapid.Map(rapid.IntRange(0, 400), func(n int) uint32 { return uint32(makeHeader(n%4, n/4)) })
				header := rapid.OneOf(rapid.Just[uint32](0), plausible, rapid.Uint32()).Draw(t, "header")
				before := f
				if f.Accept(Header(header), rapid.IntRange(-1, size+1).Draw(t, "length")) != nil {
					require.Equal(t, before, f, "a refused frame was recorded")
				}
			},
			"read": func(t *rapid.T) { f.Consume(rapid.IntRange(0, len(f.Readable())).Draw(t, "n")) },
			"send": func(t *rapid.T) {
				if n := f.Writable(); n > 0 {
					n = rapid.IntRange(1, n).Draw(t, "n")
					require.LessOrEqual(t, int(f.Send(n).Addr)+n, size)
				}
			},
			"": func(t *rapid.T) {
				require.LessOrEqual(t, f.unread+f.owedBytes, size)
				require.LessOrEqual(t, f.owedFrames, Frames)
				require.LessOrEqual(t, f.byteCredits, size)
				require.LessOrEqual(t, f.frameCredits, minFrames)
			},
		})
	})
}

// side is one end of a simulated connection, whose frames arrive in order.
type side struct {
	Flow
	peer             *side
	unsent, expected []byte
	arrived          []arrival // each holds one of this side's receives
}

type arrival struct {
	header Header
	n      int
}

func (s *side) post(t *testing.T, frame Frame, data []byte) {
	copy(s.peer.Ring[frame.Addr:][:len(data)], data)
	s.peer.arrived = append(s.peer.arrived, arrival{frame.Header, len(data)})
	if len(s.peer.arrived) >= Receives { // the hello may hold one
		require.Fail(t, "a frame found no receive")
	}
}

// step is one call of a Conn that writes and reads at most so many bytes. It
// reports whether anything happened.
func (s *side) step(t *testing.T, write, read int) (moved bool) {
	for _, a := range s.arrived {
		require.NoError(t, s.Accept(a.header, a.n))
	}
	moved, s.arrived = len(s.arrived) > 0, nil
	if n := min(write, len(s.unsent), s.Writable()); n > 0 {
		s.post(t, s.Send(n), s.unsent[:n])
		s.unsent, moved = s.unsent[n:], true
	}
	if len(s.unsent) == 0 && !s.FINSent {
		s.post(t, s.SendFIN(), nil)
	}
	if n := min(read, len(s.Readable())); n > 0 {
		require.True(t, bytes.Equal(s.expected[:n], s.Readable()[:n]), "the bytes differ")
		s.Consume(n)
		s.expected, moved = s.expected[n:], true
	}
	if s.CreditsDue() {
		s.post(t, s.Send(0), nil)
		moved = true
	}
	return moved
}

func TestNoScheduleLosesAByteOrDeadlocksTheCredits(t *testing.T) {
	data := make([]byte, 90_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	there, back := data[:60_000], data[60_000:]
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 1))
		sides := [2]*side{{unsent: there, expected: back}, {unsent: back, expected: there}}
		for i, s := range sides {
			s.Ring, s.peer = make([]byte, MinRing+random.IntN(2)*907), sides[1-i]
			s.peer.Start(Hello{Frames: Frames, Size: len(s.Ring)})
		}
		// Long runs of one side are what exhausts its credits.
		for range 20 {
			s := sides[random.IntN(2)]
			write, read := []int{0, 1, 1, 1, 30, 3000}[random.IntN(6)], []int{0, 0, 1, 1500}[random.IntN(4)]
			for steps := 1 + random.IntN(200); steps > 0 && s.step(t, write, read); steps-- {
			}
		}
		// From any such state, two sides that read must finish and then send no more.
		for rounds, moved := 0, true; moved; rounds++ {
			require.Less(t, rounds, 10_000, "seed %d: the sides trade credits for ever", seed)
			moved = sides[0].step(t, len(data), len(data))
			moved = sides[1].step(t, len(data), len(data)) || moved
		}
		for _, s := range sides {
			require.Zero(t, len(s.expected), "seed %d: deadlock", seed)
			require.True(t, s.FINReceived, "seed %d", seed)
		}
	}
}
