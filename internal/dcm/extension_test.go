package dcm

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func choiceOf(ip string, mtu int) Choice { return Choice{netip.MustParseAddr(ip).As16(), mtu} }

func extended(t *testing.T, e Extension) ([]byte, Extension) {
	t.Helper()
	m := Message{Type: RC, QPN: 1, GID: [16]byte{15: 1}, MTU: 1024, Extension: e}
	b, err := EncodeFrame(OpRequest, m, netip.MustParseAddrPort("192.0.2.1:1"), Version)
	require.NoError(t, err)
	f, err := DecodeFrame(b, OpRequest)
	require.NoError(t, err)
	return b, f.Extension
}

func TestTheExtensionIsFrozen(t *testing.T) {
	e := Extension{NeedsGRH: true, Choices: []Choice{choiceOf("10.7.0.2", 1024), choiceOf("fd00::2", 4096)}}
	b, got := extended(t, e)
	assert.Equal(t, e, got)
	assert.EqualValues(t, 1, b[34])
	assert.Equal(t, "7047"+"030a070002"+"85fd000000000000000000000000000002"+"00", hex.EncodeToString(b[92:117]))

	b, got = extended(t, Extension{})
	assert.Zero(t, got)
	assert.Zero(t, b[34])
	assert.Equal(t, make([]byte, 56), b[92:])
}

func TestChoicesThatDoNotFitAreLeftOut(t *testing.T) {
	v4, v6 := choiceOf("10.7.0.2", 256), choiceOf("fd00::2", 256)
	_, got := extended(t, Extension{Choices: slices.Repeat([]Choice{v4}, 11)})
	assert.Len(t, got.Choices, 10)
	_, got = extended(t, Extension{Choices: []Choice{v6, v6, v4, v6, v4, v4, v4, v4}})
	assert.Equal(t, []Choice{v6, v6, v4, v4, v4, v4}, got.Choices)
}

func TestChoicesEndAtAnEntryThatIsNotValid(t *testing.T) {
	const good = "\x03\x0a\x07\x00\x02"
	for list, want := range map[string]int{
		"pg" + good: 0, "pG" + good + "\x06\x0a\x07\x00\x03": 1, "pG" + good + "\x03\x00\x00\x00\x00" + good: 1, "pG\x83": 0,
		"pG" + good + good + good + good + good + good + good + good + "\x83\xfd": 8,
	} {
		header := make([]byte, HeaderSize)
		copy(header[offChoices:], list)
		assert.Len(t, decodeChoices(header), want, "%q", list)
	}
}
