package rc

import (
	"encoding/hex"
	"errors"
	"testing"

	"pgregory.net/rapid"
)

const goldenHello = "50524453" + "01" + "01" + "007d" + "00018000" + "0a0b0c0d" + "00007f0011223344"

func TestHelloHasTheDocumentedForm(t *testing.T) {
	want := hello{roleClient, 125, 96 << 10, 0x0a0b0c0d, 0x7f0011223344}
	if got := hex.EncodeToString(want.encode()); got != goldenHello {
		t.Errorf("wrote %s", got)
	}
	laterVersion := goldenHello[:8] + "02" + goldenHello[10:] + "ffff"
	for _, text := range []string{goldenHello, laterVersion} {
		b, _ := hex.DecodeString(text)
		if got, err := decodeHello(b, roleClient); got != want || err != nil {
			t.Errorf("read %s as %+v, %v", text, got, err)
		}
	}
}

func TestABadHelloIsRefused(t *testing.T) {
	with := func(offset int, text string) string {
		return goldenHello[:2*offset] + text + goldenHello[2*offset+len(text):]
	}
	for name, text := range map[string]string{
		"empty": "", "short": goldenHello[:46], "magic": with(0, "51"), "version 0": with(4, "00"), "our own role": with(5, "02"),
		"7 frames": with(6, "0007"), "256 frames": with(6, "0100"),
		"no ring": with(8, "00000000"), "small ring": with(8, "00000fff"), "large ring": with(8, "00400001"),
	} {
		b, _ := hex.DecodeString(text)
		if _, err := decodeHello(b, roleClient); !errors.Is(err, ErrFraming) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAHeaderHoldsTheLargestCredits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		frames, bytes := rapid.IntRange(0, maxReceives).Draw(t, "frames"), rapid.IntRange(0, maxRing).Draw(t, "bytes")
		h := makeHeader(frames, bytes)
		if fin := h | headerFIN; h == fin || h.frames() != frames || h.bytes() != bytes || fin.frames() != frames || fin.bytes() != bytes {
			t.Fatalf("got %#x", h)
		}
	})
}

// These bounds are what keeps every index into the rings, and every credit, in range.
func TestNoFramesTakeAStreamOutOfBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = minRing
		c := &Conn{in: inbound{ring: make([]byte, size)}, out: outbound{peer: hello{receives: minReceives, size: size}, sent: 100, frames: 2}}
		in, out := &c.in, &c.out
		t.Repeat(map[string]func(*rapid.T){
			"frame": func(t *rapid.T) {
				plausible := rapid.Map(rapid.IntRange(0, 400), func(n int) uint32 { return uint32(makeHeader(n%4, n/4)) })
				before, m := *in, Message{
					IsWrite: true, Written: rapid.IntRange(0, size+1).Draw(t, "length"),
					Imm: rapid.OneOf(rapid.Just[uint32](0), plausible, rapid.Uint32()).Draw(t, "header"),
				}
				if c.accept(&m) != nil && (in.received != before.received || in.fin != before.fin) {
					t.Fatal("a refused frame was booked")
				}
			},
			"read": func(t *rapid.T) {
				in.consumed += uint64(rapid.IntRange(0, len(in.readable())).Draw(t, "n"))
			},
			"credit": func(*rapid.T) { in.owedFrames, in.credited = 0, in.consumed },
			"": func(t *rapid.T) {
				if in.received-in.credited > size || in.owedFrames > streamFrames || out.credited > out.sent || out.frames > minReceives {
					t.Fatalf("received %d, credited %d, owed %d; %+v", in.received, in.credited, in.owedFrames, *out)
				}
			},
		})
	})
}
