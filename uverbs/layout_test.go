package uverbs

import (
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/verbs"
)

// leaf is a field that is no struct, with where it lies.
type leaf struct {
	Name         string
	Offset, Size uintptr
	Kind         reflect.Kind
}

func leaves(t reflect.Type) (all []leaf) {
	for f := range t.Fields() {
		if f.Type.Size() > 0 {
			all = append(all, leaf{f.Name, f.Offset, f.Type.Size(), f.Type.Kind()})
		}
	}
	return all
}

// Requests and completions reach the provider by a conversion of the slice.
func TestRequestsHaveTheProvidersLayout(t *testing.T) {
	for ours, theirs := range map[reflect.Type]reflect.Type{
		reflect.TypeFor[SendRequest](): reflect.TypeFor[provider.Send](),
		reflect.TypeFor[RecvRequest](): reflect.TypeFor[provider.Recv](),
		reflect.TypeFor[Bind]():        reflect.TypeFor[provider.Bind](),
		reflect.TypeFor[SGE]():         reflect.TypeFor[provider.SGE](),
		reflect.TypeFor[Completion]():  reflect.TypeFor[provider.Completion](),
	} {
		got, want := leaves(ours), leaves(theirs)
		for i := range min(len(got), len(want)) {
			if got[i].Name == "_" {
				want[i].Name = "_"
			}
		}
		assert.Equal(t, want, got, ours)
		assert.Equal(t, theirs.Size(), ours.Size(), ours)
	}
	assert.Equal(t, reflect.TypeFor[provider.MR](), reflect.TypeFor[MR]().Field(0).Type)
	assert.Equal(t, reflect.TypeFor[provider.MW](), reflect.TypeFor[MW]().Field(0).Type)
	assert.Equal(t, reflect.TypeFor[provider.AH](), reflect.TypeFor[AH]().Field(0).Type.Field(0).Type)
}

func TestEnumsHaveTheProvidersNumbers(t *testing.T) {
	for _, pair := range [][2]int{
		{int(OpSend), int(provider.OpSend)}, {int(OpSendImm), int(provider.OpSendImm)},
		{int(OpWrite), int(provider.OpWrite)}, {int(OpWriteImm), int(provider.OpWriteImm)},
		{int(OpRead), int(provider.OpRead)}, {int(OpCompareSwap), int(provider.OpCompareSwap)},
		{int(OpFetchAdd), int(provider.OpFetchAdd)}, {int(OpBindMW), int(provider.OpBindMW)},
		{int(OpLocalInvalidate), int(provider.OpLocalInvalidate)}, {int(OpSendInvalidate), int(provider.OpSendInvalidate)},
		{int(SendFenced), int(provider.SendFenced)}, {int(SendSignaled), int(provider.SendSignaled)},
		{int(SendSolicited), int(provider.SendSolicited)},
		{int(WaitAuto), int(verbs.WaitAuto)}, {int(WaitPoll), int(verbs.WaitPoll)},
		{int(WaitSleep), int(verbs.WaitSleep)}, {int(WaitSolicited), int(verbs.WaitSolicited)},
	} {
		assert.Equal(t, pair[0], pair[1])
	}
}
