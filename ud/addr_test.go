package ud_test

import (
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

func TestAddrSurvivesItsTextForm(t *testing.T) {
	device.Pure(t)
	rapid.Check(t, func(t *rapid.T) {
		gid := uverbs.GID(rapid.SliceOfN(rapid.Byte(), 16, 16).Draw(t, "gid"))
		if rapid.Bool().Draw(t, "IPv4") {
			gid = netip.AddrFrom4([4]byte(gid[:])).As16()
		}
		qpn, qkey, lid := rapid.Uint32Max(1<<24-1).Draw(t, "qpn"), rapid.Uint32().Draw(t, "qkey"), rapid.Uint16().Draw(t, "lid")
		want := rapid.SampledFrom([]ud.Addr{ud.NewAddr(gid, qpn, qkey).WithLID(lid), {}}).Draw(t, "addr")
		var decoded ud.Addr
		parsed, parseErr := ud.ParseAddr(want.String())
		text, err := json.Marshal(want)
		require.NoError(t, errors.Join(parseErr, err, json.Unmarshal(text, &decoded)))
		require.Equal(t, want, parsed)
		require.Equal(t, want, decoded)
	})
}

func TestAddrHasTheDocumentedForm(t *testing.T) {
	device.Pure(t)
	const text = "[fe80::1]:17/0x78654321@5"
	a, err := ud.ParseAddr(text)
	require.NoError(t, err)
	assert.Equal(t, []any{"fe80::1", uint32(17), uint32(0x78654321), uint16(5), text}, []any{a.GID().String(), a.QPN(), a.QKey(), a.LID(), a.String()})
	for text, valid := range map[string]bool{"192.0.2.1:17/0x1": true, "[::]:17/0x1@5": true, "[::]:17/0x1": false, "192.0.2.1:0/0x1": false} {
		a, err := ud.ParseAddr(text)
		require.NoError(t, err)
		assert.Equal(t, valid, a.IsValid(), text)
		assert.Equal(t, text, a.String())
	}
}

func TestABadAddrNamesItsBadPartAndChangesNothing(t *testing.T) {
	device.Pure(t)
	for text, part := range map[string]string{
		"": "GID and QP number", "192.0.2.1/0x1": "GID and QP number", "fe80::1:17/0x1": "GID and QP number",
		"db1:17/0x1": "GID,", "[fe80::1%eth0]:17/0x1": "GID,",
		"192.0.2.1:16777216/0x1": "QP number", "192.0.2.1:-1/0x1": "QP number",
		"192.0.2.1:17": "Q_Key", "192.0.2.1:17/0x100000000": "Q_Key",
		"192.0.2.1:17/0x1@": "LID", "192.0.2.1:17/0x1@65536": "LID",
	} {
		before := ud.Addr{}.WithQPN(9)
		a := before
		cmtest.WantError(t, a.UnmarshalText([]byte(text)), os.ErrInvalid, "no valid "+part)
		assert.Equal(t, before, a, text)
	}
}
