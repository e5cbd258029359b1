package mlx5_test

import (
	"context"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

const deviceName = "mlx5_0"

// A loopback is the model's first device, whose QPs send to themselves.
type loopback struct {
	t   *testing.T
	dev *uverbs.Device
	pd  *uverbs.PD
	mr  *uverbs.MR
	// path leads to the device's own port.
	path uverbs.Path
}

// newLoopback leaves its objects to the device's Close, and checks that this frees them all.
func newLoopback(t *testing.T) *loopback {
	t.Helper()
	device.CheckLeaks(t, device.AllowOpenAtClose())
	before := ringBytes(t)
	dev, err := uverbs.Open(deviceName, nil)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, dev.Close())
		assert.Equal(t, before, ringBytes(t), "bytes that are mapped for rings")
	})
	l := &loopback{t: t, dev: dev}
	l.pd, err = dev.NewPD()
	require.NoError(t, err)
	l.mr, err = l.pd.Register(make([]byte, 4096), uverbs.AccessLocalWrite|uverbs.AccessMWBind|remoteAccess)
	require.NoError(t, err)
	gid, err := dev.GID(1, 0)
	require.NoError(t, err)
	port, err := dev.Port(1)
	require.NoError(t, err)
	l.path = uverbs.Path{GID: gid.GID, LID: port.LID}
	return l
}

// ringBytes is the size of the private mappings that a forked child does not get.
func ringBytes(t *testing.T) (total uint64) {
	t.Helper()
	text, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	var kib uint64
	for line := range strings.Lines(string(text)) {
		switch words := strings.Fields(line); words[0] {
		case "Size:":
			kib, err = strconv.ParseUint(words[1], 10, 64)
			require.NoError(t, err)
		case "VmFlags:":
			if strings.Contains(line, " dc ") && !strings.Contains(line, " sh ") {
				total += kib << 10
			}
		}
	}
	return total
}

func (l *loopback) newCQ(size int) *uverbs.CQ {
	l.t.Helper()
	cq, err := l.dev.NewCQ(size)
	require.NoError(l.t, err)
	return cq
}

// newQP returns a QP in RTS whose sends and receives complete on cq.
func (l *loopback) newQP(kind uverbs.QPType, cq *uverbs.CQ, srq *uverbs.SRQ, caps uverbs.QPCaps) *uverbs.QP {
	l.t.Helper()
	qp, err := l.pd.NewQP(&uverbs.QPConfig{Type: kind, SendCQ: cq, RecvCQ: cq, SRQ: srq, Caps: caps})
	require.NoError(l.t, err)
	attr := uverbs.QPAttr{
		Port: 1, Access: remoteAccess, Path: l.path, MTU: 1024, DestQPN: qp.Number(),
		ReadsIn: 1, ReadsOut: 1, Timeout: 14, Retries: 7, RNRRetries: 7, RNRTimer: 1,
	}
	for i, mask := range masksToRTS(kind) {
		attr.State = uverbs.StateInit + uverbs.QPState(i)
		require.NoError(l.t, qp.Modify(attr, mask|uverbs.AttrState))
	}
	return qp
}

// masksToRTS returns what the moves to INIT, RTR and RTS need besides the state.
func masksToRTS(kind uverbs.QPType) [3]uverbs.QPMask {
	const (
		port  = uverbs.AttrPKeyIndex | uverbs.AttrPort
		route = uverbs.AttrPath | uverbs.AttrMTU | uverbs.AttrDestQPN | uverbs.AttrRecvPSN
	)
	return map[uverbs.QPType][3]uverbs.QPMask{
		uverbs.UD: {port | uverbs.AttrQKey, 0, uverbs.AttrSendPSN},
		uverbs.UC: {port | uverbs.AttrAccess, route, uverbs.AttrSendPSN},
		uverbs.RC: {
			port | uverbs.AttrAccess, route | uverbs.AttrReadsIn | uverbs.AttrRNRTimer,
			uverbs.AttrSendPSN | uverbs.AttrReadsOut | uverbs.AttrTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries,
		},
	}[kind]
}

func (l *loopback) sges(offset, length int) []uverbs.SGE {
	return []uverbs.SGE{{Addr: l.mr.Addr() + uint64(offset), Length: uint32(length), LKey: l.mr.LKey()}}
}

// write returns a signalled inline write to an offset of the MR.
func (l *loopback) write(offset int, data []byte) uverbs.SendRequest {
	return uverbs.SendRequest{
		Op: uverbs.OpWrite, Flags: uverbs.SendSignaled, Inline: data, RemoteAddr: l.mr.Addr() + uint64(offset), RKey: l.mr.RKey(),
	}
}

// succeeded sleeps until the next completion, which must be a success.
func succeeded(t *testing.T, cq *uverbs.CQ) uverbs.Completion {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var found [1]uverbs.Completion
	_, err := cq.Wait(ctx, uverbs.WaitSleep, found[:])
	assert.NoError(t, err)
	assert.Equal(t, uverbs.StatusSuccess, found[0].Status)
	return found[0]
}

// traced returns the events of a kind that f causes.
func traced(t *testing.T, kind model.EventKind, f func()) (events []model.Event) {
	t.Helper()
	require.NoError(t, model.SetMode(model.Stepped))
	require.NoError(t, model.SetTrace(true))
	f()
	require.NoError(t, model.Sync())
	all, err := model.TakeTrace()
	require.NoError(t, err)
	require.NoError(t, model.SetTrace(false))
	require.NoError(t, model.SetMode(model.Running))
	for _, e := range all {
		if e.Kind == kind {
			events = append(events, e)
		}
	}
	return events
}
