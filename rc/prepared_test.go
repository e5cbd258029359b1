package rc_test

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/uverbs"
)

// bare is a device without a connection manager.
type bare struct {
	pd  *uverbs.PD
	gid uverbs.GIDEntry
}

func openBare(t testing.TB) bare {
	device.CheckLeaks(t)
	return openBareOn(t, device.Require(t))
}

func openBareOn(t testing.TB, link device.Link) bare {
	dev, err := uverbs.Open(link.Name, nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	pd, err := dev.NewPD()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pd.Close()) })
	gids, err := dev.GIDs(1)
	require.NoError(t, err)
	return bare{pd, gids[slices.IndexFunc(gids, func(e uverbs.GIDEntry) bool { return e.GID.Addr() == link.Addr && e.Type == uverbs.GIDTypeRoCEv2 })]}
}

func (b bare) prepare(t testing.TB, cfg *rc.Config) *rc.Prepared {
	p, err := rc.Prepare(b.pd, 1, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Close()) })
	return p
}

// peer describes p to the side that connects to it.
func (b bare) peer(p *rc.Prepared) rc.Peer {
	return rc.Peer{Path: uverbs.Path{GID: b.gid.GID, GIDIndex: b.gid.Index}, QPN: p.QPN(), MTU: p.MTU(), ReadDepth: p.ReadDepth()}
}

// handshake is a user's own: JSON over conn, and then one byte for a clean close.
func (b bare) handshake(conn net.Conn, p *rc.Prepared, psn uint32) (*rc.Endpoint, error) {
	ours, theirs := b.peer(p), rc.Peer{}
	type offer struct {
		QPN, PSN  uint32
		MTU       uverbs.MTU
		ReadDepth int
	}
	var told offer
	written := start(func() error {
		text, _ := json.Marshal(offer{ours.QPN, psn, ours.MTU, ours.ReadDepth})
		return errOf(conn.Write(text))
	})
	if err := errors.Join(json.NewDecoder(conn).Decode(&told), written()); err != nil {
		return nil, err
	}
	theirs.Path, theirs.QPN, theirs.MTU, theirs.ReadDepth = ours.Path, told.QPN, told.MTU, told.ReadDepth
	theirs.SendPSN, theirs.RecvPSN = psn, told.PSN
	theirs.OnEnd = func(clean bool) {
		go func() {
			if clean {
				_, _ = conn.Write([]byte{0})
			}
			conn.Close()
		}()
	}
	e, err := p.Connect(theirs)
	if err == nil {
		go func() { e.NotifyPeerGone(errOf(conn.Read(make([]byte, 1)))) }()
	}
	return e, err
}

func (b bare) connect(t *testing.T, one, other *rc.Prepared) (*rc.Endpoint, *rc.Endpoint) {
	near, far := net.Pipe()
	wait := cmtest.Go(func() (*rc.Endpoint, error) { return b.handshake(far, other, 0xfffffe) })
	x, err := b.handshake(near, one, 12345)
	require.NoError(t, err)
	y, err := wait()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, errors.Join(x.Close(), y.Close())) })
	return x, y
}

func TestAHandshakeOfTheUsersOwnGivesAWholeEndpoint(t *testing.T) {
	dev, ctx := openBare(t), cmtest.Context(t)
	a, b := dev.connect(t, dev.prepare(t, &rc.Config{MTU: 512}), dev.prepare(t, &rc.Config{ReadDepth: 4}))
	for _, pair := range [][2]*rc.Endpoint{{a, b}, {b, a}} {
		e, peer := pair[0], pair[1]
		info := e.Info()
		assert.Equal(t, []any{uverbs.MTU(512), 4, peer.Info().QPN}, []any{info.MTU, info.ReadDepth, info.RemoteQPN})
		assert.Equal(t, peer.LocalAddr().String(), e.RemoteAddr().String())
		assert.NotEqual(t, e.LocalAddr().String(), e.RemoteAddr().String())
		require.NoError(t, e.Probe(ctx))
		require.NoError(t, e.Send(ctx, noise(1, 4096))) // b's sequence numbers wrap here
		wantMessage(t, ctx, peer, noise(1, 4096))
		buf := register(t, e, make([]byte, 2000))
		require.NoError(t, e.Read(ctx, buf, share(t, peer, noise(2, 2000), rc.RemoteRead), 0))
		wantBytes(t, buf.Bytes(), noise(2, 2000))
	}
	require.NoError(t, a.Close())
	require.ErrorIs(t, errOf(b.Recv(ctx, nil)), io.EOF)
}

func TestAHandshakeOfTheUsersOwnCanCarryAStream(t *testing.T) {
	device.Logic(t)
	dev, ctx := openBare(t), cmtest.Context(t)
	var prepared [2]*rc.Prepared
	for i := range prepared {
		var err error
		prepared[i], err = rc.PrepareStream(dev.pd, 1, nil)
		require.NoError(t, err)
	}
	a, b := dev.connect(t, prepared[0], prepared[1])
	wait := cmtest.Go(func() (*rc.Conn, error) { return rc.StreamServer(ctx, b) })
	client, err := rc.StreamClient(ctx, a)
	require.NoError(t, err)
	server, err := wait()
	require.NoError(t, err)
	require.NoError(t, errOf(client.Write(noise(1, 5000))))
	require.NoError(t, client.Close())
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	wantBytes(t, got, noise(1, 5000))

	plain, _ := dev.connect(t, dev.prepare(t, nil), dev.prepare(t, nil))
	cmtest.WantError(t, errOf(rc.StreamClient(ctx, plain)), os.ErrInvalid, "PrepareStream")
}

func TestTheHooksRunOnceAndInOrder(t *testing.T) {
	device.Logic(t)
	dev := openBare(t)
	for _, abort := range []bool{false, true} {
		var calls []string
		p := dev.prepare(t, nil)
		peer := dev.peer(p)
		peer.OnEnd = func(clean bool) { calls = append(calls, map[bool]string{true: "clean", false: "broken"}[clean]) }
		peer.OnClose = func() { calls = append(calls, "closed") }
		e, err := p.Connect(peer)
		require.NoError(t, err)
		require.ErrorIs(t, errOf(p.Connect(peer)), net.ErrClosed)
		want := []string{"clean", "closed"}
		if abort {
			e.Abort(nil)
			want[0] = "broken"
		}
		require.NoError(t, errors.Join(e.Close(), e.Close()))
		assert.Equal(t, want, calls)
	}
}

func TestAFailedConnectFreesThePreparedAndCallsNoHook(t *testing.T) {
	dev := openBare(t)
	for name, spoil := range map[string]func(*rc.Peer){
		"no MTU":         func(p *rc.Peer) { p.MTU = 0 },
		"no path":        func(p *rc.Peer) { p.Path = uverbs.Path{} },
		"no such GID":    func(p *rc.Peer) { p.Path.GIDIndex = 200 },
		"wide QP number": func(p *rc.Peer) { p.QPN = 1 << 24 },
		"negative depth": func(p *rc.Peer) { p.ReadDepth = -1 },
	} {
		p := dev.prepare(t, nil)
		peer := dev.peer(p)
		peer.OnEnd = func(bool) { t.Errorf("%s: OnEnd was called", name) }
		spoil(&peer)
		require.Error(t, errOf(p.Connect(peer)), name)
		left := p.Device().Stats()
		assert.Zero(t, left.QPs+left.CQs+left.MRs, "%s: left %+v", name, left)
	}
}

func TestAPeerThatNeverAnswersIsUnreachable(t *testing.T) {
	dev, ctx := openBare(t), cmtest.Context(t)
	connect := func(cfg *rc.Config, readDepth int) *rc.Endpoint {
		silent := dev.peer(dev.prepare(t, nil))
		silent.ReadDepth = readDepth
		e, err := dev.prepare(t, cfg).Connect(silent)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, e.Close()) })
		return e
	}
	err := connect(&rc.Config{AckTimeout: time.Millisecond}, 1).Send(ctx, []byte("hello?"))
	cmtest.WantError(t, err, rc.ErrUnreachable, "nothing yet", dev.gid.GID.String())
	require.ErrorIs(t, err, uverbs.StatusRetryExceeded)

	err = connect(&rc.Config{AckTimeout: time.Minute, ProbeTimeout: 30 * time.Millisecond}, 1).Probe(ctx)
	cmtest.WantError(t, err, rc.ErrUnreachable, "4791")
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	e := connect(&rc.Config{ProbeTimeout: -1}, 0)
	require.NoError(t, e.Probe(ctx))
	cmtest.WantError(t, e.Read(ctx, rc.Buffer{}, forge(t, 0, 1, 8), 0), os.ErrPermission, "serves no reads")
}

func TestABadConfigNamesItsField(t *testing.T) {
	device.Logic(t)
	dev := openBare(t)
	for word, cfg := range map[string]*rc.Config{
		"MaxMessage": {MaxMessage: -1}, "SendDepth": {SendDepth: 1 << 30}, "RecvDepth": {RecvDepth: -1},
		"ReadDepth": {ReadDepth: 256}, "MTU": {MTU: 1500}, "Wait": {Wait: uverbs.WaitSolicited},
		"AckTimeout": {AckTimeout: -1}, "too much to pin": {MaxMessage: 1 << 30, RecvDepth: 1000},
	} {
		cmtest.WantError(t, errOf(rc.Prepare(dev.pd, 1, cfg)), os.ErrInvalid, word)
	}
	for word, cfg := range map[string]*rc.StreamConfig{
		"ReadBuffer": {ReadBuffer: 4095}, "WriteBuffer": {WriteBuffer: 4<<20 + 1}, "HelloTimeout": {HelloTimeout: -1}, "MTU": {MTU: 1},
	} {
		cmtest.WantError(t, errOf(rc.PrepareStream(dev.pd, 1, cfg)), os.ErrInvalid, word)
	}
	cmtest.WantError(t, errOf(rc.Prepare(nil, 1, nil)), os.ErrInvalid, "PD")
	cmtest.WantError(t, errOf(rc.Prepare(dev.pd, 2, nil)), os.ErrInvalid, "port 2")
	cmtest.WantError(t, errOf(rc.StreamClient(t.Context(), nil)), os.ErrInvalid, "PrepareStream")
}

func TestEndpointsPinWhatTheirConfigsSay(t *testing.T) {
	device.Logic(t)
	if os.Getpagesize() != 4096 {
		testenv.Lack(t, "the documented sizes are for pages of 4 KiB")
	}
	dev := openBare(t)
	for wantKiB, prepare := range map[int64]func() (*rc.Prepared, error){
		80:  func() (*rc.Prepared, error) { return rc.Prepare(dev.pd, 1, nil) },
		164: func() (*rc.Prepared, error) { return rc.PrepareStream(dev.pd, 1, nil) },
		28:  func() (*rc.Prepared, error) { return rc.PrepareStream(dev.pd, 1, smallStream) },
	} {
		p, err := prepare()
		require.NoError(t, err)
		assert.Equal(t, wantKiB<<10, p.Device().Stats().PinnedBytes)
		require.NoError(t, p.Close())
	}
}

func TestReceivesArePostedBeforeTheHandshake(t *testing.T) {
	device.Logic(t)
	eachPair(t, nil, nil, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		for _, e := range []*rc.Endpoint{a, b} {
			for i := range 15 {
				require.NoError(t, e.Send(ctx, noise(i, 10)))
			}
			require.NoError(t, e.Flush(ctx)) // though the peer has not called Recv
		}
		for i := range 15 {
			wantMessage(t, ctx, a, noise(i, 10))
			wantMessage(t, ctx, b, noise(i, 10))
		}
	})
}
