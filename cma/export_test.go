package cma

import (
	"encoding/binary"

	"github.com/purerdma/purerdma/internal/abi"
)

// Raise gives each of the adapter's cm_ids an event, from the bytes that the
// kernel would write for it.
func (a *Adapter) Raise(kind uint32, status int32) {
	var keys []uint64
	a.channel.mu.Lock()
	for key := range a.channel.ids {
		keys = append(keys, key)
	}
	a.channel.mu.Unlock()
	for _, key := range keys {
		event := new(abi.CMEvent)
		raw := abi.Bytes(event)
		binary.NativeEndian.PutUint64(raw, key)
		binary.NativeEndian.PutUint32(raw[12:], kind)
		binary.NativeEndian.PutUint32(raw[16:], uint32(status))
		a.channel.dispatch(event)
		clear(raw) // as the reader's next event would
	}
}
