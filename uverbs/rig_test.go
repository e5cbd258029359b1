package uverbs_test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"testing"

	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"

	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	patience = 20 * time.Second
	qkey     = 0x1234abcd

	remoteAccess = uverbs.AccessRemoteWrite | uverbs.AccessRemoteRead | uverbs.AccessRemoteAtomic
	fullAccess   = uverbs.AccessLocalWrite | uverbs.AccessMWBind | remoteAccess
)

// routes returns the command routes to test. The short matrix gives each kernel one.
func routes() []uverbs.CommandRoute {
	all := []uverbs.CommandRoute{uverbs.RouteIoctl, uverbs.RouteWrite}
	if device.Full() || testenv.Device() != testenv.RXE {
		return all
	}
	index, _ := testenv.Kernel()
	return all[index%len(all):][:1]
}

// pick returns what the device under test is expected to give.
func pick[T any](onRXE, onMLX5 T) T {
	if device.OnModel() {
		return onMLX5
	}
	return onRXE
}

// rig is an open device with a PD. What it makes is closed when the test ends.
type rig struct {
	testing.TB
	ctx  context.Context
	link device.Link
	dev  *uverbs.Device
	pd   *uverbs.PD
	self uverbs.Path // to the device's own IPv4 GID
}

// onRoutes runs test under the leak check, once on each route.
func onRoutes(t *testing.T, test func(*rig), options ...device.LeakOption) {
	t.Helper()
	link := device.Require(t)
	for _, route := range routes() {
		t.Run(route.String(), func(t *testing.T) {
			device.CheckLeaks(t, options...)
			defer failOnSetupError(t)
			test(newRig(t, link, route))
		})
	}
}

func newRig(t testing.TB, link device.Link, route uverbs.CommandRoute) *rig {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	r := &rig{TB: t, ctx: ctx, link: link}
	r.dev = keep(r, must(uverbs.Open(link.Name, &uverbs.Config{CommandRoute: route})))
	r.pd = keep(r, must(r.dev.NewPD()))
	r.self = pathTo(r.dev, link.Addr, link.Addr)
	return r
}

// panicker lets a role use a rig. Its process ends without cleaning up.
type panicker struct{ testing.TB }

func (panicker) Helper()                           {}
func (panicker) Cleanup(func())                    {}
func (panicker) Errorf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

// inChild returns a function that runs test in a process of its own, for a test
// that changes its process for good. It must be called before TestMain.
func inChild(name string, test func(testing.TB, device.Link)) func(*testing.T) {
	device.RegisterRole(name, func(link device.Link, _ []string) error {
		test(panicker{}, link)
		return nil
	})
	return func(t *testing.T) {
		device.OnlyRXE(t, "it changes how its process meets the kernel")
		rxe.RequireGuest(t)
		device.CheckLeaks(t)
		assert.Zero(t, device.Start(t, name).Wait(), "the child's status")
	}
}

// run is t.Run on the same device.
func (r *rig) run(name string, test func(*rig)) {
	r.TB.(*testing.T).Run(name, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		defer failOnSetupError(t)
		sub := *r
		sub.TB, sub.ctx = t, ctx
		test(&sub)
	})
}

func pathTo(dev *uverbs.Device, from, to netip.Addr) uverbs.Path {
	for _, entry := range must(dev.GIDs(1)) {
		if entry.GID.Addr() == from.WithZone("") && entry.Type == uverbs.GIDTypeRoCEv2 {
			return uverbs.Path{GID: to.As16(), GIDIndex: entry.Index}
		}
	}
	panic("no GID for " + from.String())
}

// must unwraps the result of set-up that the test is not about.
func must[T any](v T, err error) T {
	if err != nil {
		panic(setupError{err})
	}
	return v
}

type setupError struct{ error }

// failOnSetupError, when deferred, makes a failed must end its own test alone.
func failOnSetupError(t testing.TB) {
	if p := recover(); p != nil {
		if err, ok := p.(setupError); ok {
			require.NoError(t, err.error, "set-up")
		}
		panic(p)
	}
}

func keep[T io.Closer](r *rig, object T) T {
	r.Cleanup(func() { assert.NoError(r, object.Close()) })
	return object
}

// wantError requires an error that wraps target and says all the words.
func wantError(t testing.TB, err, target error, words ...string) {
	t.Helper()
	require.ErrorIs(t, err, target)
	for _, word := range words {
		assert.ErrorContains(t, err, word)
	}
}

func (r *rig) eventually(what string, done func() bool) {
	r.Helper()
	for !done() {
		require.NoError(r, r.ctx.Err(), "waiting until %s", what)
		time.Sleep(time.Millisecond)
	}
}

// event returns the next event of one type.
func (r *rig) event(kind uverbs.EventType) uverbs.Event {
	r.Helper()
	for {
		e, err := r.dev.NextEvent(r.ctx)
		require.NoError(r, err, "waiting for %v", kind)
		if e.Type == kind {
			return e
		}
	}
}

func noise(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(rand.N(255) + 1)
	}
	return b
}

func (r *rig) register(buf []byte, access uverbs.Access) *uverbs.MR {
	return keep(r, must(r.pd.Register(buf, access)))
}

// source registers n random bytes, none of them zero, and sink n zeros.
func (r *rig) source(n int) *uverbs.MR { return r.register(noise(n), fullAccess) }
func (r *rig) sink(n int) *uverbs.MR   { return r.register(make([]byte, n), fullAccess) }

func part(mr *uverbs.MR, offset, length int) []uverbs.SGE {
	return []uverbs.SGE{must(mr.SGE(offset, length))}
}

func whole(mr *uverbs.MR) []uverbs.SGE { return part(mr, 0, len(mr.Bytes())) }

// end is a QP with a CQ of its own.
type end struct {
	*uverbs.QP
	r  *rig
	cq *uverbs.CQ
}

// newEnd makes a QP in RESET. Both queues complete on cfg.SendCQ, or on a new CQ.
func (r *rig) newEnd(cfg uverbs.QPConfig) end {
	if cfg.SendCQ == nil {
		cfg.SendCQ = keep(r, must(r.dev.NewCQ(255)))
	}
	cfg.RecvCQ, cfg.Caps.Inline = cfg.SendCQ, cmp.Or(cfg.Caps.Inline, 16)
	return end{keep(r, must(r.pd.NewQP(&cfg))), r, cfg.SendCQ}
}

// pair returns two QPs in RTS, connected to each other unless they are UD.
func (r *rig) pair(cfg uverbs.QPConfig) (a, b end) {
	a, b = r.newEnd(cfg), r.newEnd(cfg)
	r.connect(a, b)
	return a, b
}

func (r *rig) rc() (a, b end) { return r.pair(uverbs.QPConfig{Type: uverbs.RC}) }
func (r *rig) ud() (a, b end) { return r.pair(uverbs.QPConfig{Type: uverbs.UD}) }

func (r *rig) connect(a, b end) {
	r.Helper()
	require.NoError(r, bringUp(a.QP, attrFor(r.self, b.Number()), uverbs.StateRTS))
	require.NoError(r, bringUp(b.QP, attrFor(r.self, a.Number()), uverbs.StateRTS))
}

func attrFor(path uverbs.Path, peer uint32) uverbs.QPAttr {
	return uverbs.QPAttr{
		Access: remoteAccess, Port: 1, QKey: qkey, Path: path, MTU: 1024, DestQPN: peer,
		SendPSN: 0xfffffe, RecvPSN: 0xfffffe, // so that every test wraps them
		ReadsOut: 4, ReadsIn: 4, Timeout: 18, Retries: 6, RNRRetries: 7, RNRTimer: 14,
	}
}

// bringUpMasks holds what the moves to INIT, RTR and RTS need.
var bringUpMasks = map[uverbs.QPType][3]uverbs.QPMask{
	uverbs.UD: {uverbs.AttrPKeyIndex | uverbs.AttrPort | uverbs.AttrQKey, 0, uverbs.AttrSendPSN},
	uverbs.UC: {
		uverbs.AttrPKeyIndex | uverbs.AttrPort | uverbs.AttrAccess,
		uverbs.AttrPath | uverbs.AttrMTU | uverbs.AttrDestQPN | uverbs.AttrRecvPSN,
		uverbs.AttrSendPSN,
	},
	uverbs.RC: {
		uverbs.AttrPKeyIndex | uverbs.AttrPort | uverbs.AttrAccess,
		uverbs.AttrPath | uverbs.AttrMTU | uverbs.AttrDestQPN | uverbs.AttrRecvPSN | uverbs.AttrReadsIn | uverbs.AttrRNRTimer,
		uverbs.AttrSendPSN | uverbs.AttrReadsOut | uverbs.AttrTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries,
	},
}

// bringUp takes a QP from RESET to a state no later than RTS.
func bringUp(qp *uverbs.QP, attr uverbs.QPAttr, to uverbs.QPState) error {
	for attr.State = uverbs.StateInit; attr.State <= to; attr.State++ {
		if err := qp.Modify(attr, uverbs.AttrState|bringUpMasks[qp.Type()][attr.State-1]); err != nil {
			return err
		}
	}
	return nil
}

func (e end) moveTo(state uverbs.QPState) {
	e.r.Helper()
	require.NoError(e.r, e.Modify(uverbs.QPAttr{State: state}, uverbs.AttrState))
}

func (e end) receive(id uint64, sges []uverbs.SGE) {
	e.r.Helper()
	require.NoError(e.r, e.PostRecv(uverbs.RecvRequest{ID: id, SGEs: sges}))
}

// next waits for a completion, whatever its status.
func (e end) next() uverbs.Completion {
	e.r.Helper()
	var c [1]uverbs.Completion
	_, err := e.cq.Wait(e.r.ctx, uverbs.WaitSleep, c[:])
	require.NoError(e.r, err)
	return c[0]
}

// expect waits for a successful completion of op.
func (e end) expect(op uverbs.CompletionOp) uverbs.Completion {
	e.r.Helper()
	c := e.next()
	require.Equal(e.r, uverbs.StatusSuccess, c.Status, "request %d", c.ID)
	require.Equal(e.r, op, c.Op)
	require.Equal(e.r, e.Number(), c.QPN)
	return c
}

// expectFailure waits for a completion with one of the statuses.
func (e end) expectFailure(statuses ...uverbs.Status) uverbs.Completion {
	e.r.Helper()
	c := e.next()
	require.Contains(e.r, statuses, c.Status, "request %d", c.ID)
	return c
}

// post posts one request, signalled.
func (e end) post(request uverbs.SendRequest) {
	e.r.Helper()
	request.Flags |= uverbs.SendSignaled
	require.NoError(e.r, e.PostSend(request))
}

func (e end) expectNothing() {
	e.r.Helper()
	var c [1]uverbs.Completion
	assert.Empty(e.r, c[:must(e.cq.Poll(c[:]))])
}

// sendTo moves a fresh message from e to its connected peer, and checks it.
func (e end) sendTo(peer end, size int) {
	e.r.Helper()
	src, dst := e.r.source(size), e.r.sink(size+1)
	peer.receive(7, whole(dst))
	e.post(uverbs.SendRequest{ID: 8, SGEs: whole(src)})
	assert.EqualValues(e.r, 8, e.expect(uverbs.CompletedSend).ID, "the send's id")
	c := peer.expect(uverbs.CompletedRecv)
	assert.EqualValues(e.r, 7, c.ID, "the receive's id")
	assert.Equal(e.r, src.Bytes(), dst.Bytes()[:c.Length])
}
