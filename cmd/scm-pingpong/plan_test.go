package main

import (
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/uverbs"
)

func TestPrivateDataIsFrozen(t *testing.T) {
	for want, p := range map[string]plan{
		"53435050 01 00 00 00 00 00 0000 00000040 00000001 00002710 00000000000003e8 00000000 00000000": defaultPlan,
		"53435050 01 00 02 01 01 00 0200 00010000 00000020 000001f4 0000000100000000 00000000 00000000": {
			op: opRead, bandwidth: true, wait: uverbs.WaitPoll, mtu: 512, size: 64 << 10, depth: 32, timeout: time.Second / 2, iters: 1 << 32},
		"53435050 01 04 00 00 02 00 0000 00000001 00000064 000003e8 0000000000000009 00000003 00000008": {
			mode: modeMember, wait: uverbs.WaitSleep, size: 1, depth: 100, timeout: time.Second, iters: 9, group: 3, index: 8},
	} {
		data := p.encode()
		assert.Equal(t, strings.ReplaceAll(want, " ", ""), hex.EncodeToString(data))
		assert.LessOrEqual(t, len(data), cma.MaxRequestData)
		got, err := decodePlan(append(data, 0, 0, 0))
		require.NoError(t, err)
		assert.Equal(t, p, got)
	}
	assert.Equal(t, []int{1, 2, 3, 1, 3}, []int{int(modeUD), int(modeStream), int(modeConnections), int(opWrite), int(opAtomic)})
}

func TestAcceptDataIsFrozen(t *testing.T) {
	memory, err := rc.NewRemote(0x1000, 7, 64, rc.RemoteRead)
	require.NoError(t, err)
	handle, _ := memory.MarshalBinary()
	w := acceptData{group: 5, memory: memory}
	assert.Equal(t, "SCPW\x00\x00\x00\x05"+string(handle), string(w.encode()))
	for _, w := range []acceptData{w, {}} {
		got, err := decodeAcceptData(append(w.encode(), 0))
		require.NoError(t, err)
		assert.Equal(t, w, got)
	}
}

func TestOtherPrivateDataIsForeign(t *testing.T) {
	for _, data := range [][]byte{nil, []byte("hello"), make([]byte, 56), []byte(planMagic), []byte(acceptMagic)} {
		_, err := decodePlan(data)
		assert.Equal(t, errForeign, err, "%q", data)
		_, err = decodeAcceptData(data)
		assert.Equal(t, errForeign, err, "%q", data)
	}
	_, err := decodeAcceptData(defaultPlan.encode())
	assert.Equal(t, errForeign, err, "an echo of the plan")
}

func TestInvalidPlansAreRefused(t *testing.T) {
	for i, spoil := range []func(*plan){
		func(p *plan) { p.mode = 5 },
		func(p *plan) { p.op = 4 },
		func(p *plan) { p.wait = uverbs.WaitSolicited },
		func(p *plan) { p.mtu = 1500 },
		func(p *plan) { p.size = 0 },
		func(p *plan) { p.size = -1 /* sent as 1<<32 - 1 */ },
		func(p *plan) { p.op = opAtomic },
		func(p *plan) { p.depth = 0 },
		func(p *plan) { p.depth = -1 },
		func(p *plan) { p.size, p.depth = maxBytes, 2 },
		func(p *plan) { p.iters = 0 },
		func(p *plan) { p.iters = -1 },
		func(p *plan) { p.timeout = 0 },
		func(p *plan) { p.mode, p.iters = modeConnections, maxConnections+1 },
		func(p *plan) { p.mode, p.size = modeConnections, copyLimit+1 },
		func(p *plan) { p.mode, p.op = modeStream, opAtomic; p.size = 8 },
		func(p *plan) { p.mode, p.bandwidth = modeUD, true },
	} {
		p := defaultPlan
		spoil(&p)
		_, err := decodePlan(p.encode())
		require.Error(t, err, "plan %d", i)
		assert.NotEqual(t, errForeign, err, "plan %d", i)
		assert.LessOrEqual(t, len(err.Error()), scm.MaxPrivateData, "plan %d", i)
	}
	future := defaultPlan.encode()
	future[len(planMagic)]++
	_, err := decodePlan(future)
	assert.ErrorContains(t, err, "version 2")
}

func TestPeerTextIsEscaped(t *testing.T) {
	assert.Equal(t, `busy\x1b[2J\n\u202e\xff`, printable([]byte("busy\x1b[2J\n\u202e\xff\x00\x00")))
}
