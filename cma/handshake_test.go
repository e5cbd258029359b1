package cma_test

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
)

func TestPrivateDataArrivesPaddedUpToItsLimit(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	checkError(t, errorOf(r.Dial(r.ctx, r.address, pattern(cma.MaxRequestData+1), nil)), os.ErrInvalid, "limit is 56")
	for _, n := range []struct{ request, reply int }{{0, 0}, {5, 9}, {cma.MaxRequestData, cma.MaxReplyData}} {
		wait := r.startDial(r.address, pattern(n.request))
		req := r.next()
		assert.Equal(t, padded(pattern(n.request), cma.MaxRequestData), req.PrivateData())
		// None of these uses the request up.
		checkError(t, errorOf(req.Accept(r.ctx, pattern(cma.MaxReplyData+1), nil)), os.ErrInvalid, "limit is 196")
		checkError(t, req.Reject(pattern(cma.MaxRejectData+1)), os.ErrInvalid, "limit is 148")
		checkError(t, errorOf(req.AcceptUD(r.ctx, nil, nil)), os.ErrInvalid, "IsUD")
		accepted, err := req.Accept(r.ctx, pattern(n.reply), nil)
		require.NoError(t, err)
		dialer, err := wait()
		require.NoError(t, err)
		checkError(t, req.Reject(nil), net.ErrClosed, "answered")
		r.checkTraffic(dialer, accepted)
		assert.Len(t, r.Connections(), 2)
		require.NoError(t, errors.Join(dialer.Close(), accepted.Close()))
		assert.Equal(t, padded(pattern(n.request), cma.MaxRequestData), accepted.PrivateData())
		assert.Equal(t, padded(pattern(n.reply), cma.MaxReplyData), dialer.PrivateData())
	}
}

func TestARejectionCarriesItsPrivateData(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	u := r.newUD(nil)
	for limit, dial := range map[int]func() (any, error){
		cma.MaxRejectData:  func() (any, error) { return r.Dial(r.ctx, r.address, nil, nil) },
		cma.MaxUDReplyData: func() (any, error) { return r.DialUD(r.ctx, u, r.address, nil) },
	} {
		for _, n := range []int{0, limit} {
			wait := cmtest.Go(dial)
			require.NoError(t, r.next().Reject(pattern(n)))
			_, err := wait()
			reject, ok := errors.AsType[*cma.RejectError](err)
			if !ok || reject.ByManager {
				t.Fatalf("got %v, want the application's rejection", err)
			}
			assert.Equal(t, padded(pattern(n), limit), reject.PrivateData)
		}
	}
	if failed := r.Stats().Handshakes.HandshakesFailed; failed != 8 {
		t.Errorf("%d failed handshakes, want 4 on each side", failed)
	}
}

func TestAPortWithNoListenerRefuses(t *testing.T) {
	r := newRig(t, nil)
	require.NoError(t, r.listener.Close())
	r.checkSettles()
	checkError(t, errorOf(r.Dial(r.ctx, r.address, nil, nil)), syscall.ECONNREFUSED, "nothing listens")
	checkError(t, errorOf(r.DialUD(r.ctx, r.newUD(nil), r.address, nil)), syscall.ECONNREFUSED, "nothing listens")
}

func TestEitherSideDisconnects(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	for first := range 2 {
		var ends [2]*rc.Endpoint
		ends[0], ends[1] = r.pair(r.address)
		closer, other := ends[first], ends[1-first]
		require.NoError(t, closer.Send(r.ctx, []byte("last")))
		require.NoError(t, closer.Close())
		if n, err := other.Recv(r.ctx, make([]byte, 9)); n != 4 || err != nil {
			t.Fatalf("the last message: %d bytes, %v", n, err)
		}
		assert.ErrorIs(t, errorOf(other.Recv(r.ctx, nil)), io.EOF)
		// The closer's cm_id goes with the answer, which does not wait for Close.
		cmtest.Eventually(t, "only the open endpoint has a cm_id", func() bool {
			records := r.Stats().Handshakes.Records
			return len(records) == 1 && records[cr.StateDisconnected] == 1
		})
		require.NoError(t, other.Close())
	}
}

func TestBothSidesTakeTheSmallerReadDepth(t *testing.T) {
	r := newRig(t, nil)
	for _, depths := range [][2]int{{2, 8}, {8, 2}} {
		wait := cmtest.Go(func() (*rc.Endpoint, error) { return r.Dial(r.ctx, r.address, nil, &rc.Config{ReadDepth: depths[0]}) })
		accepted, err := r.next().Accept(r.ctx, nil, &rc.Config{ReadDepth: depths[1]})
		require.NoError(t, err)
		dialer, err := wait()
		require.NoError(t, err)
		if a, b := dialer.Info(), accepted.Info(); a.ReadDepth != 2 || b.ReadDepth != 2 || a.RemoteQPN != b.QPN {
			t.Errorf("depths %v gave %+v and %+v", depths, a, b)
		}
	}
}

func TestAnMTUBelowThePathsIsRefused(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	small := &rc.Config{MTU: 256}
	wait := r.startDial(r.address, nil)
	checkError(t, errorOf(r.next().Accept(r.ctx, nil, small)), os.ErrInvalid, "MTU")
	checkRefused(t, errorOf(wait()), "MTU")

	wait = cmtest.Go(func() (*rc.Endpoint, error) { return r.Dial(r.ctx, r.address, nil, small) })
	if _, err := r.next().Accept(r.ctx, nil, nil); err == nil {
		t.Error("the dialer gave up, and Accept succeeded")
	}
	checkError(t, errorOf(wait()), os.ErrInvalid, "MTU")
}

func TestAnUnansweredRequestIsRefusedInTime(t *testing.T) {
	patient := newRig(t, &cma.Config{HandshakeTimeout: cmtest.Patience})
	hasty := newRigOn(t, patient.link, &cma.Config{HandshakeTimeout: 100 * time.Millisecond})
	hasty.checkSettles()
	checkRefused(t, errorOf(patient.Dial(patient.ctx, hasty.address, nil, nil)), "not answered in time")
	checkRefused(t, errorOf(patient.DialUD(patient.ctx, patient.newUD(nil), hasty.address, nil)), "not answered in time")
	ctx, cancel := context.WithTimeout(hasty.ctx, 50*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, errorOf(hasty.listener.Next(ctx)), context.DeadlineExceeded)
}

func TestADialWithNoReplyTimesOut(t *testing.T) {
	patient := newRig(t, &cma.Config{HandshakeTimeout: cmtest.Patience})
	hasty := newRigOn(t, patient.link, &cma.Config{HandshakeTimeout: 200 * time.Millisecond})
	checkError(t, errorOf(hasty.Dial(hasty.ctx, patient.address, nil, nil)), os.ErrDeadlineExceeded, "timed out")
	if s := hasty.Stats(); len(s.Handshakes.Records) != 0 || s.Handshakes.HandshakesFailed != 1 {
		t.Errorf("left %+v", s.Handshakes)
	}
}

func TestCancellingEitherSideFailsTheOther(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	ctx, cancel := context.WithCancel(r.ctx)
	wait := cmtest.Go(func() (*rc.Endpoint, error) { return r.Dial(ctx, r.address, nil, nil) })
	req := r.next()
	cancel()
	assert.ErrorIs(t, errorOf(wait()), context.Canceled)
	if _, err := req.Accept(r.ctx, nil, nil); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("accepting a dialer that has left gave %v", err)
	}

	wait = r.startDial(r.address, nil)
	assert.ErrorIs(t, errorOf(r.next().Accept(ctx, nil, nil)), context.Canceled)
	checkRefused(t, errorOf(wait()), "canceled")
}

// The delays grow until a dial is through, so that they fall on every step at any speed.
func TestCancellingAtAnyStepLeavesNothing(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	serving, stop := context.WithCancel(r.ctx)
	served := cmtest.Go(func() (any, error) {
		for {
			req, err := r.listener.Next(serving)
			if err != nil {
				return nil, err
			}
			if ep, err := req.Accept(r.ctx, nil, nil); err == nil {
				_ = ep.Close()
			}
		}
	})
	for delay := 100 * time.Microsecond; ; delay += delay / 3 {
		p, err := rc.Prepare(r.PD(), r.Port(), nil)
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(r.ctx, delay)
		ep, err := r.DialPrepared(ctx, p, r.address, nil)
		if cancel(); err == nil {
			require.NoError(t, ep.Close())
			break
		}
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatal(err)
		}
	}
	stop()
	assert.ErrorIs(t, errorOf(served()), context.Canceled)
}

func TestRequestsBeyondTheCapOrLeftAtCloseAreRefused(t *testing.T) {
	r := newRig(t, &cma.Config{MaxPending: 1})
	taken := r.startDial(r.address, nil)
	req := r.next()
	left := r.startDial(r.address, nil)
	cmtest.Eventually(t, "two requests wait", func() bool { return r.Stats().Handshakes.Records[cr.StateAcceptingData] == 2 })
	checkRefused(t, errorOf(r.Dial(r.ctx, r.address, nil, nil)), "too many")
	require.NoError(t, r.listener.Close())
	checkRefused(t, errorOf(left()), "closed")
	assert.ErrorIs(t, errorOf(r.listener.Next(r.ctx)), net.ErrClosed)
	require.NoError(t, errorOf(req.Accept(r.ctx, nil, nil)))
	require.NoError(t, errorOf(taken()))
}

func TestClosingTheAdapterEndsItsHandshakes(t *testing.T) {
	other := newRig(t, nil)
	r := newRigOn(t, other.link, nil)
	ours, theirs := r.startDial(other.address, nil), other.startDial(r.address, nil)
	other.next()
	req := r.next()
	require.NoError(t, r.Close())
	assert.ErrorIs(t, errorOf(ours()), net.ErrClosed)
	if _, rejected := errors.AsType[*cma.RejectError](errorOf(theirs())); !rejected {
		t.Error("the dialer of a closed adapter was not rejected")
	}
	assert.ErrorIs(t, req.Reject(nil), net.ErrClosed)
	assert.ErrorIs(t, errorOf(r.Listen(":0")), net.ErrClosed)
	if records := r.Stats().Handshakes.Records; len(records) != 0 {
		t.Errorf("left %v", records)
	}
}

func TestConcurrentDialsFindTheirOwnPeersWithNoGoroutineEach(t *testing.T) {
	const n = 16
	r := newRig(t, nil)
	before := runtime.NumGoroutine()
	var dials, accepts [n]func() (*rc.Endpoint, error)
	for i := range n {
		dials[i] = r.startDial(r.address, []byte{byte(i)})
		accepts[i] = cmtest.Go(func() (*rc.Endpoint, error) {
			req, err := r.listener.Next(r.ctx)
			if err != nil {
				return nil, err
			}
			return req.Accept(r.ctx, req.PrivateData(), nil)
		})
	}
	for i := range n {
		ep, err := dials[i]()
		require.NoError(t, errors.Join(err, errorOf(accepts[i]())))
		assert.Equal(t, []byte{byte(i)}, ep.PrivateData()[:1])
	}
	cmtest.Eventually(t, "no goroutine is left", func() bool { return runtime.NumGoroutine() <= before })
}

func TestAUDLookUpIntroducesBothSides(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	for _, c := range []struct {
		name           string
		qkeys          [2]uint32
		request, reply int
		introduced     bool
	}{
		{"defaults", [2]uint32{}, 3, cma.MaxUDReplyData, true},
		{"own Q_Keys", [2]uint32{11, 22}, cma.MaxUDRequestData - 12, cma.MaxUDReplyData - 12, true},
		{"no room for the QPN", [2]uint32{}, cma.MaxUDRequestData, 0, false},
	} {
		t.Log(c.name)
		u, v := r.newUD(&ud.Config{QKey: c.qkeys[0], RecvDepth: 1}), r.newUD(&ud.Config{QKey: c.qkeys[1], RecvDepth: 1})
		wait := r.startDialUD(u, pattern(c.request))
		req := r.next()
		checkError(t, errorOf(req.Accept(r.ctx, nil, nil)), os.ErrInvalid, "IsUD")
		dialer, err := req.AcceptUD(r.ctx, v, pattern(c.reply))
		require.NoError(t, err)
		listener, err := wait()
		require.NoError(t, err)
		assert.Equal(t, padded(pattern(c.request), cma.MaxUDRequestData), dialer.PrivateData)
		assert.Equal(t, padded(pattern(c.reply), cma.MaxUDReplyData), listener.PrivateData)
		want := u.LocalAddr()
		if !c.introduced {
			want = want.WithQPN(0)
		}
		if dialer.Addr != want || listener.Addr != v.LocalAddr() || (v.Stats().Peers == 1) != c.introduced {
			t.Fatalf("found %v and %v, with %+v; want %v and %v", dialer.Addr, listener.Addr, v.Stats(), want, v.LocalAddr())
		}
		require.NoError(t, u.SendTo(r.ctx, []byte("there"), listener.Addr))
		_, from, err := v.RecvFrom(r.ctx, make([]byte, 9))
		if require.NoError(t, err); c.introduced {
			from = dialer.Addr
		}
		require.NoError(t, v.SendTo(r.ctx, []byte("back"), from))
		require.NoError(t, errorOf(u.RecvMessage(r.ctx, make([]byte, 9))))
		require.NoError(t, errors.Join(u.Close(), v.Close()))
	}
}

func TestAQKeyThatCannotBeToldIsRefused(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	u := r.newUD(&ud.Config{QKey: 5})
	checkError(t, errorOf(r.DialUD(r.ctx, u, r.address, pattern(cma.MaxUDRequestData+1))), os.ErrInvalid, "limit is 180")
	wait := r.startDialUD(u, pattern(cma.MaxUDRequestData))
	checkError(t, errorOf(r.next().AcceptUD(r.ctx, u, nil)), os.ErrInvalid, "Q_Key")
	checkRefused(t, errorOf(wait()), "Q_Key")
}

func TestBadOptionsOpenNothing(t *testing.T) {
	link := requireLink(t)
	rxe.CheckLeaks(t)
	for _, cfg := range []*cma.Config{{HandshakeTimeout: -1}, {MaxPending: -1}, {Port: 2}, {GIDIndex: new(99)}} {
		if a, err := cma.Open(link.Name, cfg); err == nil {
			t.Errorf("%+v opened, and closed with %v", cfg, a.Close())
		}
	}
}

func TestAFloodOfRefusalsHoldsABoundedNumberOfCMIDs(t *testing.T) {
	const limit, dials = 3, 12
	dialer := newRig(t, nil)
	r := newRigOn(t, dialer.link, &cma.Config{MaxPending: 1})
	r.checkSettles()
	u := dialer.newUD(nil)
	resume := r.StallRefusals(limit)
	defer resume()
	results := make(chan error, dials)
	for range dials {
		go func() { results <- errorOf(dialer.DialUD(r.ctx, u, r.address, nil)) }()
	}
	cmtest.Eventually(t, "every request is sent, and the refusals are at their cap", func() bool {
		return dialer.Stats().Handshakes.Records[cr.StateRepPending] == dials && r.Stats().Handshakes.HandshakesFailed >= limit
	})
	time.Sleep(100 * time.Millisecond) // for a reader that does not stop
	assert.EqualValues(t, limit, r.Stats().Handshakes.HandshakesFailed)
	resume()
	for range dials - 1 {
		checkRefused(t, <-results, "too many")
	}
	require.NoError(t, r.next().Reject(nil))
	assert.Error(t, <-results)
}
