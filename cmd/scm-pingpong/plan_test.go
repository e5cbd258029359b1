package main

import (
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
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
		if hex.EncodeToString(data) != strings.ReplaceAll(want, " ", "") || len(data) > cma.MaxRequestData {
			t.Errorf("%+v is sent as %x, not %s", p, data, want)
		}
		if got, err := decodePlan(append(data, 0, 0, 0)); err != nil || got != p {
			t.Errorf("%x with padding gives %+v, %v", data, got, err)
		}
	}
	if got := [...]int{int(modeUD), int(modeStream), int(modeConnections), int(opWrite), int(opAtomic)}; got != [...]int{1, 2, 3, 1, 3} {
		t.Errorf("the codes have moved: %v", got)
	}
}

func TestWelcomeIsFrozen(t *testing.T) {
	memory, err := rc.NewRemote(0x1000, 7, 64, rc.RemoteRead)
	cmtest.Check(t, err)
	handle, _ := memory.MarshalBinary()
	w := welcome{group: 5, memory: memory}
	if got := string(w.encode()); got != "SCPW\x00\x00\x00\x05"+string(handle) {
		t.Errorf("the welcome is %x", got)
	}
	for _, w := range []welcome{w, {}} {
		if got, err := decodeWelcome(append(w.encode(), 0)); got != w || err != nil {
			t.Errorf("%+v comes back as %+v, %v", w, got, err)
		}
	}
}

func TestOtherPrivateDataIsForeign(t *testing.T) {
	for _, data := range [][]byte{nil, []byte("hello"), make([]byte, 56), []byte(planMagic), []byte(welcomeMagic)} {
		_, planErr := decodePlan(data)
		if _, welcomeErr := decodeWelcome(data); planErr != errForeign || welcomeErr != errForeign {
			t.Errorf("%q gives %v and %v", data, planErr, welcomeErr)
		}
	}
	if _, err := decodeWelcome(defaultPlan.encode()); err != errForeign {
		t.Errorf("an echo of the plan gives %v", err)
	}
}

func TestAbsurdPlansAreRefused(t *testing.T) {
	for i, spoil := range []func(*plan){
		func(p *plan) { p.mode = 5 },
		func(p *plan) { p.op = 4 },
		func(p *plan) { p.wait = uverbs.WaitSolicited },
		func(p *plan) { p.mtu = 1500 },
		func(p *plan) { p.size = 0 },
		func(p *plan) { p.size = 1<<32 - 1 },
		func(p *plan) { p.op = opAtomic },
		func(p *plan) { p.depth = 0 },
		func(p *plan) { p.depth = 1<<32 - 1 },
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
		if _, err := decodePlan(p.encode()); err == nil || err == errForeign || len(err.Error()) > scm.MaxPrivateData {
			t.Errorf("plan %d, %+v, gives %v", i, p, err)
		}
	}
	future := defaultPlan.encode()
	future[len(planMagic)]++
	if _, err := decodePlan(future); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("a later version gives %v", err)
	}
}
