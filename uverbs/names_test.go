package uverbs_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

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
		assert.Equal(t, c[1], c[0], "the name")
	}
}

func TestOnlyFiveMTUsAreValid(t *testing.T) {
	var valid []uverbs.MTU
	for m := uverbs.MTU(-4096); m <= 8192; m++ {
		if m.IsValid() {
			valid = append(valid, m)
		}
	}
	assert.Equal(t, "[256 512 1024 2048 4096]", fmt.Sprint(valid), "the valid MTUs")
}

func TestNextKeyStaysWithItsWindow(t *testing.T) {
	assert.EqualValues(t, 0x12ff, uverbs.NextKey(0x12fe), "the next key")
	assert.EqualValues(t, 0x1200, uverbs.NextKey(0x12ff), "the next key")
}
