package abitest

import (
	"strings"
	"testing"
)

func TestWrongFactsAreCaught(t *testing.T) {
	const header, c, members = "rdma/ib_user_verbs.h", "ib_uverbs_sge", "addr length lkey"
	type right struct {
		Addr         uint64
		Length, LKey uint32
	}
	type swapped struct {
		Addr         uint64
		LKey, Length uint32
	}
	type narrow struct {
		Addr   uint64
		Length uint16
		LKey   uint32
	}
	type short struct{ Addr uint64 }
	Check(t, header, Struct[right](c, members), Const(2, "IB_UVERBS_WR_SEND"))
	for complaint, facts := range map[string]Facts{
		"lkey) == 0 + 8":    Struct[swapped](c, members),
		"length) == 0 + 10": Struct[narrow](c, members),
		"sge) == 8":         Struct[short](c, members),
		"LKey is given no":  Struct[right](c, "addr length"),
		"UVERBS_WR_SEND) =": Const(3, "IB_UVERBS_WR_SEND"),
	} {
		if err := compile(header, facts); err == nil || !strings.Contains(err.Error(), complaint) {
			t.Errorf("want a complaint about %q, got %v", complaint, err)
		}
	}
}
