package stream

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

const goldenHello = "50524453" + "01" + "01" + "007d" + "00018000" + "0a0b0c0d" + "00007f0011223344"

func TestHelloHasTheDocumentedForm(t *testing.T) {
	want := Hello{Client, Frames, 96 << 10, 0x0a0b0c0d, 0x7f0011223344}
	assert.Equal(t, goldenHello, hex.EncodeToString(want.Encode()))
	laterVersion := goldenHello[:8] + "02" + goldenHello[10:] + "ffff"
	for _, text := range []string{goldenHello, laterVersion} {
		b, _ := hex.DecodeString(text)
		got, err := DecodeHello(b, Client)
		require.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
}

func TestABadHelloIsRefused(t *testing.T) {
	with := func(offset int, text string) string {
		return goldenHello[:2*offset] + text + goldenHello[2*offset+len(text):]
	}
	for name, text := range map[string]string{
		"empty": "", "short": goldenHello[:46], "magic": with(0, "51"), "version 0": with(4, "00"), "our own role": with(5, "02"),
		"7 frames": with(6, "0007"), "256 frames": with(6, "0100"), "no ring": with(8, "00000000"),
		"small ring": with(8, "00000fff"), "large ring": with(8, "00400001"), "ring of 4 GiB": with(8, "ffffffff"),
	} {
		b, _ := hex.DecodeString(text)
		_, err := DecodeHello(b, Client)
		assert.Error(t, err, name)
	}
}

func TestAHeaderHoldsTheLargestCredits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		frames, bytes := rapid.IntRange(0, maxFrames).Draw(t, "frames"), rapid.IntRange(0, MaxRing).Draw(t, "bytes")
		h := makeHeader(frames, bytes)
		fin := h | headerFIN
		require.NotEqual(t, h, fin)
		require.Equal(t, []int{frames, bytes, frames, bytes}, []int{h.frames(), h.bytes(), fin.frames(), fin.bytes()})
	})
}
