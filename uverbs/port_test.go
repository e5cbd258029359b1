package uverbs_test

import (
	"encoding/json"
	"net/netip"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func TestARoCEPortHasTheDefaultPartitionAndNeedsAGRH(t *testing.T) {
	onRoutes(t, func(r *rig) {
		assert.Equal(r, []uint16{0xffff}, must(r.dev.PKeys(1)))
		port := must(r.dev.Port(1))
		assert.True(r, port.NeedsGRH)
		assert.EqualValues(r, port.ActiveSpeed, port.ActiveSpeedEx)
		wantError(r, errOf(r.dev.PKeys(2)), os.ErrInvalid, "port 2")
	})
}

func TestCountersAgreeWithRDMAStatistic(t *testing.T) {
	device.OnlyRXE(t, "it needs the kernel's RDMA netlink")
	rxe.RequireGuest(t)
	onRoutes(t, func(r *rig) {
		before := must(r.dev.Counters(1)).Hardware
		a, b := r.rc()
		a.sendTo(b, 8)
		var shown []map[string]json.RawMessage
		require.NoError(r, json.Unmarshal(must(exec.Command("rdma", "-j", "statistic", "show", "link", r.link.Name+"/1").Output()), &shown))
		require.Len(r, shown, 1)
		delete(shown[0], "ifindex")
		delete(shown[0], "ifname")
		delete(shown[0], "port")
		after := must(r.dev.Counters(1)).Hardware
		assert.JSONEq(r, string(must(json.Marshal(shown[0]))), string(must(json.Marshal(after))))
		assert.Equal(r, before["rdma_sends"]+1, after["rdma_sends"])
		assert.Equal(r, after, must(uverbs.SysfsCounters("/sys/class/infiniband/"+r.link.Name+"/ports/1/hw_counters")))
	})
}

func TestCQsTakeTheCompletionVectorsInTurn(t *testing.T) {
	device.OnlyModel(t, "it reads the commands")
	onRoutes(t, func(r *rig) {
		vectors := r.dev.Attr().CompletionVectors
		require.Greater(r, vectors, 1)
		require.NoError(r, model.SetTrace(true))
		defer func() { assert.NoError(r, model.Reset()) }()
		for range vectors {
			keep(r, must(r.dev.NewCQ(1)))
		}
		used := map[uint64]bool{}
		for _, event := range must(model.TakeTrace()) {
			if event.Name == "CREATE_CQ" {
				used[event.Attrs["Vector"]] = true
			}
		}
		assert.Len(r, used, vectors)
	})
}

func TestAReplyLeavesFromTheAddressThatWasAsked(t *testing.T) {
	link := device.RequireIsolated(t)
	onRoutes(t, func(r *rig) {
		for _, addr := range []netip.Addr{link.Addr, link.Addr6} {
			a, b := r.ud()
			asked := pathTo(r.dev, addr, addr)
			asked.TrafficClass = 0x28
			question, answer := r.sink(uverbs.GRHSize+1), r.sink(uverbs.GRHSize+1)
			b.receive(0, whole(question))
			a.receive(0, whole(answer))
			require.NoError(r, a.PostSend(uverbs.SendRequest{Inline: []byte("?"), AH: keep(r, must(r.pd.NewAH(asked))), QPN: b.Number(), QKey: qkey}))
			c := b.expect(uverbs.CompletedRecv)
			back := must(r.dev.ReplyPath(1, &c, question.Bytes()))
			assert.Equal(r, uverbs.Path{Port: 1, GID: asked.GID, GIDIndex: asked.GIDIndex, TrafficClass: 0x28}, back)
			require.NoError(r, b.PostSend(uverbs.SendRequest{Inline: []byte("!"), AH: keep(r, must(r.pd.NewAH(back))), QPN: c.SourceQPN, QKey: qkey}))
			a.expect(uverbs.CompletedRecv)
			assert.EqualValues(r, '!', answer.Bytes()[uverbs.GRHSize])

			wantError(r, errOf(r.dev.ReplyPath(1, &c, make([]byte, uverbs.GRHSize))), os.ErrInvalid, "no network header")
			wantError(r, errOf(r.dev.ReplyPath(1, &c, nil)), os.ErrInvalid, "first 40 bytes")
			question.Bytes()[uverbs.GRHSize-1] ^= 0x80
			wantError(r, errOf(r.dev.ReplyPath(1, &c, question.Bytes())), uverbs.ErrNoGID, "port 1 does not have")
		}
	})
}

func TestAMessageAboveThePortsLimitIsRefused(t *testing.T) {
	device.OnlyModel(t, "rxe carries the most that the standard allows")
	onRoutes(t, func(r *rig) {
		a, _ := r.rc()
		limit := must(r.dev.Port(1)).MaxMessage
		wantError(r, a.PostSend(uverbs.SendRequest{SGEs: []uverbs.SGE{{Length: uint32(limit) + 1}}}), os.ErrInvalid, "a message takes 1073741824")
	})
}
