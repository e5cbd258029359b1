package ud_test

import (
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"testing"

	"pgregory.net/rapid"

	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

func TestAddrSurvivesItsTextForm(t *testing.T) {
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
		if err = errors.Join(parseErr, err, json.Unmarshal(text, &decoded)); err != nil || parsed != want || decoded != want {
			t.Fatalf("got %v and %v: %v", parsed, decoded, err)
		}
	})
}

func TestAddrHasTheDocumentedForm(t *testing.T) {
	const text = "[fe80::1]:17/0x78654321@5"
	a, err := ud.ParseAddr(text)
	if err != nil || a.GID().String() != "fe80::1" || a.QPN() != 17 || a.QKey() != 0x78654321 || a.LID() != 5 || a.String() != text {
		t.Errorf("got %v, %v", a, err)
	}
	for text, valid := range map[string]bool{"192.0.2.1:17/0x1": true, "[::]:17/0x1@5": true, "[::]:17/0x1": false, "192.0.2.1:0/0x1": false} {
		if a, err := ud.ParseAddr(text); err != nil || a.IsValid() != valid || a.String() != text {
			t.Errorf("%s: got %v, valid %v, %v", text, a, a.IsValid(), err)
		}
	}
}

func TestABadAddrNamesItsBadPartAndChangesNothing(t *testing.T) {
	for text, part := range map[string]string{
		"": "GID and QP number", "192.0.2.1/0x1": "GID and QP number", "fe80::1:17/0x1": "GID and QP number",
		"db1:17/0x1": "GID,", "[fe80::1%eth0]:17/0x1": "GID,",
		"192.0.2.1:16777216/0x1": "QP number", "192.0.2.1:-1/0x1": "QP number",
		"192.0.2.1:17": "Q_Key", "192.0.2.1:17/0x100000000": "Q_Key",
		"192.0.2.1:17/0x1@": "LID", "192.0.2.1:17/0x1@65536": "LID",
	} {
		before := ud.Addr{}.WithQPN(9)
		a := before
		if wantErr(t, a.UnmarshalText([]byte(text)), os.ErrInvalid, "no valid "+part); a != before {
			t.Errorf("%q left %v", text, a)
		}
	}
}
