package cma

import (
	"bytes"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/ud"
)

func TestOnlyASoundTrailerIsTaken(t *testing.T) {
	unknown := ud.NewAddr(netip.MustParseAddr("192.0.2.1").As16(), 0, 7)
	for name, c := range map[string]struct {
		from  ud.Addr
		spoil func([]byte) []byte
		taken bool
	}{
		"sound":          {unknown.WithQPN(17).WithQKey(9), bytes.Clone, true},
		"QPN 0":          {unknown, bytes.Clone, false},
		"QPN of 25 bits": {unknown.WithQPN(1 << 24), bytes.Clone, false},
		"shifted":        {unknown.WithQPN(17), func(b []byte) []byte { return append(b, 0) }, false},
		"only a mark":    {unknown.WithQPN(17), func([]byte) []byte { return []byte(trailerMark) }, false},
	} {
		field, _ := withTrailer([]byte("hi"), 32, c.from.QPN(), c.from.QKey())
		field = c.spoil(field)
		want, wantField := unknown, bytes.Clone(field)
		if c.taken {
			want, wantField = c.from, append([]byte("hi"), make([]byte, 30)...)
		}
		if got := takeTrailer(field, unknown); got != want || !bytes.Equal(field, wantField) {
			t.Errorf("%s: got %v and %q, want %v and %q", name, got, field, want, wantField)
		}
	}
}

func TestARefusalFitsAndIsPrintable(t *testing.T) {
	sent := refusal(errors.New("no\x1b[2J room\n" + strings.Repeat("x", 300)))
	got := decodeRejection(sent)
	if len(sent) != MaxUDReplyData || !got.ByManager || got.PrivateData != nil || !strings.HasPrefix(got.Reason, "no[2J roomxx") {
		t.Errorf("%d bytes gave %+v", len(sent), got)
	}
}

func TestTheKernelsRefusalsHaveTheirReason(t *testing.T) {
	for reason, want := range map[int32]string{3: "it lacks resources (InfiniBand's reason 3)", 33: "InfiniBand's reason 33"} {
		if got, ok := errors.AsType[*RejectError](rejectError(reason, nil)); !ok || !got.ByManager || got.Reason != want {
			t.Errorf("reason %d gave %+v", reason, got)
		}
	}
}
