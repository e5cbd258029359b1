package interop_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

const (
	dtestxQualifier  = 31112
	dtestxBufferSize = 256
)

// dtestxPrivateData is the index of the server's endpoint, which the reply repeats.
var dtestxPrivateData = make([]byte, 4)

// A dtestxSide is what one side of dtestx does. Both sides work on the first
// word of each other's buffer.
type dtestxSide struct {
	text              string // written, with imm
	imm               uint32
	beforeSwap        uint64 // its word, when the other side compares
	compare, swap     uint64
	beforeAdd, addend uint64 // its word, and what it adds twice to the other's
}

var (
	dtestxServer = dtestxSide{"Server data", 0x1111, 0x12345, 0x654321, 0x6789a, 0x10, 0x100}
	dtestxClient = dtestxSide{"Client written data", 0x7777, 0x54321, 0x12345, 0x98765, 0x100, 0x10}
)

// udaplImm converts immediate data, which uDAPL puts on the wire in host order.
func udaplImm(imm uint32) uint32 {
	return binary.BigEndian.Uint32(binary.NativeEndian.AppendUint32(nil, imm))
}

// eachAtOnce is cmtest.Each with the managers side by side, since dtestx sleeps
// for six seconds.
func eachAtOnce(t *testing.T, test func(*testing.T, cmtest.Manager)) {
	device.OneKernel(t, "dtestx sleeps")
	device.CheckLeaks(t)
	var running sync.WaitGroup
	for _, m := range cmtest.Managers {
		running.Go(func() { t.Run(m.Name, func(t *testing.T) { test(t, m) }) })
	}
	running.Wait()
}

func TestDtestxDialsGo(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, m cmtest.Manager) {
		host, ctx := m.NewHost(t), cmtest.Context(t)
		l, err := host.Listen(qualifierAddress(m, host.Link, dtestxQualifier))
		require.NoError(t, err)
		d := startDtestClient(t, "dtestx", m, "-v")
		req, err := l.Next(ctx)
		require.NoError(t, err)
		checkDtestxPrivateData(t, req.PrivateData())
		ep, err := req.Accept(ctx, dtestxPrivateData, nil)
		require.NoError(t, err)
		playDtestx(ctx, t, d, ep, dtestxServer, dtestxClient)
	})
}

func TestGoDialsDtestx(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, m cmtest.Manager) {
		host, ctx := m.NewHost(t), cmtest.Context(t)
		dial := host.Dial
		if m.Name == cmtest.SCM.Name {
			dial = openForUDAPL(t).Dial
		}
		d := startDtestServer(t, "dtestx", m, "-v")
		d.await("dat_psp_create success")
		ep, err := dial(ctx, qualifierAddress(m, host.Link, dtestxQualifier), dtestxPrivateData, nil)
		require.NoError(t, err)
		checkDtestxPrivateData(t, ep.PrivateData())
		playDtestx(ctx, t, d, ep, dtestxClient, dtestxServer)
	})
}

// checkDtestxPrivateData allows for the zeros with which rdma_cm pads.
func checkDtestxPrivateData(t *testing.T, got []byte) {
	t.Helper()
	checkBytes(t, "the private data", got, make([]byte, max(len(got), len(dtestxPrivateData))))
}

// playDtestx plays our side. dtestx paces itself by sleeping, which leaves
// three seconds for each of our steps; we follow its word and its output.
func playDtestx(ctx context.Context, t *testing.T, d *dtest, ep *rc.Endpoint, ours, theirs dtestxSide) {
	shared := make([]byte, dtestxBufferSize)
	remote := swapDtestxHandles(ctx, t, ep, shared)
	scratch, err := ep.Register(make([]byte, dtestxBufferSize))
	require.NoError(t, err)
	word, err := scratch.Slice(0, 8)
	require.NoError(t, err)
	awaitTheirs := func(want uint64) {
		cmtest.Eventually(t, "dtestx sets its word", func() bool {
			require.NoError(t, ep.Read(ctx, word, remote, 0))
			return binary.NativeEndian.Uint64(word.Bytes()) == want
		})
	}
	checkWord := func(what string, got, want uint64) {
		assert.Equal(t, want, got, "%s is %#x, want %#x", what, got, want)
	}

	m, err := ep.RecvMessage(ctx, nil)
	require.NoError(t, err)
	require.True(t, m.IsWrite, "dtestx's write came as %+v, with %q", m, shared)
	require.True(t, m.HasImm, "dtestx's write came as %+v, with %q", m, shared)
	require.Equal(t, udaplImm(theirs.imm), m.Imm)
	require.Equal(t, len(shared), m.Written)
	require.True(t, bytes.HasPrefix(shared, []byte(theirs.text+"\x00")), "dtestx's write came as %+v, with %q", m, shared)
	binary.NativeEndian.PutUint64(shared, ours.beforeSwap)
	copy(scratch.Buffer().Bytes(), "written by Go")
	require.NoError(t, ep.WriteImm(ctx, scratch.Buffer(), remote, 0, udaplImm(ours.imm)))

	awaitTheirs(theirs.beforeSwap)
	old, err := ep.CompareSwap(ctx, remote, 0, ours.compare, ours.swap)
	require.NoError(t, err)
	checkWord("the word that CompareSwap found", old, theirs.beforeSwap)
	want := ours.beforeSwap
	if theirs.compare == want {
		want = theirs.swap
	}
	d.await("dat_evd_wait for compare and swap success")
	checkWord("our word after dtestx's comparison", binary.NativeEndian.Uint64(shared), want)

	binary.NativeEndian.PutUint64(shared, ours.beforeAdd)
	awaitTheirs(theirs.beforeAdd)
	for i := range uint64(2) {
		old, err := ep.FetchAdd(ctx, remote, 0, ours.addend)
		require.NoError(t, err)
		checkWord("the word that FetchAdd found", old, theirs.beforeAdd+i*ours.addend)
	}
	checkDisconnected(ctx, t, ep)
	checkWord("our word after dtestx's additions", binary.NativeEndian.Uint64(shared), ours.beforeAdd+2*theirs.addend)
	d.checkEnd("contains: written by Go", "RDMA_WRITE_WITH_IMMEDIATE_DATA test - PASSED", "CMP_SWAP test - PASSED",
		"FETCH_ADD test - PASSED", "immed/atomic test PASSED")
}

// swapDtestxHandles shares buf and returns dtestx's buffer. A handle is a
// DAT_RMR_TRIPLET in network order.
func swapDtestxHandles(ctx context.Context, t *testing.T, ep *rc.Endpoint, buf []byte) rc.Remote {
	type triplet struct {
		Addr        uint64
		Length, Key uint32
	}
	const access = rc.RemoteRead | rc.RemoteWrite | rc.RemoteAtomic
	grant, err := ep.Share(buf, access)
	require.NoError(t, err)
	message, err := binary.Append(nil, binary.BigEndian, triplet{grant.Remote().Addr(), uint32(len(buf)), grant.Remote().Key()})
	require.NoError(t, err)
	require.NoError(t, ep.Send(ctx, message))

	var told triplet
	n, err := ep.Recv(ctx, message)
	require.NoError(t, err)
	_, err = binary.Decode(message[:n], binary.BigEndian, &told)
	require.NoError(t, err)
	remote, err := rc.NewRemote(told.Addr, told.Key, int(told.Length), access)
	require.NoError(t, err)
	return remote
}
