package uverbs_test

import (
	"fmt"
	"testing"

	"github.com/purerdma/purerdma/uverbs"
)

func TestValuesPrintByName(t *testing.T) {
	for _, c := range [][2]string{
		{uverbs.StatusRNRRetryExceeded.Error(), "receiver-not-ready retries exceeded"},
		{uverbs.Status(3).Error(), "Status(3)"},
		{uverbs.EventGIDChange.String(), "GID_CHANGE"},
		{uverbs.Event{Type: uverbs.EventDeviceFatal}.String(), "DEVICE_FATAL"},
		{uverbs.OpSendInvalidate.String(), "send with invalidate"},
		{uverbs.Access(0).String(), "0x0"},
		{(uverbs.AccessLocalWrite | uverbs.AccessMWBind | 1<<8).String(), "LocalWrite|MWBind|0x100"},
		{(uverbs.AttrReadsOut | uverbs.AttrReadsIn | uverbs.AttrDestQPN).String(), "AttrReadsOut|AttrReadsIn|AttrDestQPN"},
		{uverbs.GID{10: 0xff, 0xff, 10, 0, 0, 1}.String(), "10.0.0.1"},
		{fmt.Sprint(uverbs.StateSQE, uverbs.UC, uverbs.GIDTypeRoCEv1, uverbs.PortArmed), "SQE UC RoCE v1 ARMED"},
	} {
		equal(t, "the name", c[0], c[1])
	}
}

func TestOnlyFiveMTUsAreValid(t *testing.T) {
	var valid []uverbs.MTU
	for m := uverbs.MTU(-4096); m <= 8192; m++ {
		if m.IsValid() {
			valid = append(valid, m)
		}
	}
	equal(t, "the valid MTUs", fmt.Sprint(valid), "[256 512 1024 2048 4096]")
}

func TestNextKeyStaysWithItsWindow(t *testing.T) {
	equal(t, "the next key", uverbs.NextKey(0x12fe), 0x12ff)
	equal(t, "the next key", uverbs.NextKey(0x12ff), 0x1200)
}
