package rc_test

import (
	"encoding/json"
	"errors"
	"math"
	"math/big"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

const goldenRemote = "01" + "05" + "0000" + "0a0b0c0d" + "00007f0011223344" + "0000000000001000"

var remotes = rapid.Custom(func(t *rapid.T) rc.Remote {
	addr := rapid.Uint64().Draw(t, "addr")
	length := rapid.IntRange(0, int(min(math.MaxUint64-addr, math.MaxInt))).Draw(t, "length")
	r, err := rc.NewRemote(addr, rapid.Uint32().Draw(t, "key"), length, rc.Access(rapid.IntRange(1, 7).Draw(t, "access")))
	require.NoError(t, err)
	return r
})

func TestRemoteHasTheDocumentedForm(t *testing.T) {
	device.Pure(t)
	var r rc.Remote
	require.NoError(t, r.UnmarshalText([]byte(goldenRemote)))
	assert.Equal(t, []any{uint64(0x7f0011223344), uint32(0x0a0b0c0d), 4096, rc.RemoteRead | rc.RemoteAtomic}, []any{r.Addr(), r.Key(), r.Len(), r.Access()})
	text, _ := r.MarshalText()
	assert.Equal(t, goldenRemote, string(text))
}

func TestRemoteSurvivesEachOfItsForms(t *testing.T) {
	device.Pure(t)
	rapid.Check(t, func(t *rapid.T) {
		want := rapid.OneOf(remotes, rapid.Just(rc.Remote{})).Draw(t, "remote")
		fromBinary, fromJSON := remotes.Draw(t, "old"), remotes.Draw(t, "old")
		b, _ := want.AppendBinary([]byte("prefix"))
		text, err := json.Marshal(want)
		err = errors.Join(err, fromBinary.UnmarshalBinary(b[len("prefix"):]), json.Unmarshal(text, &fromJSON))
		require.NoError(t, err)
		require.Equal(t, want, fromBinary)
		require.Equal(t, want, fromJSON)
	})
}

func TestASliceOfARemoteStaysInsideIt(t *testing.T) {
	device.Pure(t)
	rapid.Check(t, func(t *rapid.T) {
		r := remotes.Draw(t, "remote")
		numbers := rapid.OneOf(rapid.Int(), rapid.IntRange(0, r.Len()), rapid.Just(r.Len()))
		offset, length := numbers.Draw(t, "offset"), numbers.Draw(t, "length")
		end := new(big.Int).Add(big.NewInt(int64(offset)), big.NewInt(int64(length)))
		part, err := r.Slice(offset, length)
		if offset < 0 || length < 0 || end.Cmp(big.NewInt(int64(r.Len()))) > 0 {
			require.ErrorIs(t, err, rc.ErrRange)
			return
		}
		require.NoError(t, err)
		require.Equal(t, []any{r.Addr() + uint64(offset), length, r.Key(), r.Access()}, []any{part.Addr(), part.Len(), part.Key(), part.Access()})
	})
}

func TestABadRemoteIsRefusedAndChangesNothing(t *testing.T) {
	device.Pure(t)
	for _, c := range []struct {
		text string
		want error
		word string
	}{
		{"", os.ErrInvalid, "0 bytes"},
		{goldenRemote + "00", os.ErrInvalid, "25 bytes"},
		{"zz" + goldenRemote[2:], os.ErrInvalid, "hex"},
		{"02" + goldenRemote[2:], os.ErrInvalid, "version is 2"},
		{"0100" + goldenRemote[4:], os.ErrInvalid, "access 0x0"},
		{"0109" + goldenRemote[4:], os.ErrInvalid, "access read|0x8"},
		{goldenRemote[:32] + "8000000000000000", rc.ErrRange, "bytes at address"},
		{goldenRemote[:16] + strings.Repeat("ff", 8) + goldenRemote[32:], rc.ErrRange, "4096 bytes"},
	} {
		before := forge(t, 1, 2, 3)
		r := before
		cmtest.WantError(t, r.UnmarshalText([]byte(c.text)), c.want, c.word)
		assert.Equal(t, before, r, c.text)
	}
}
