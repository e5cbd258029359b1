package ucm_test

import (
	"context"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/ucmwire"
	"github.com/purerdma/purerdma/ucm"
)

// answerTo returns the message with op by which the receiver of d answers it.
func answerTo(d dcm.Datagram, op dcm.Op) dcm.Datagram {
	return dcm.Datagram{Op: op, From: d.To, To: d.From, MTU: d.MTU}
}

// accept has s accept a raw peer's request, as far as the reply.
func (s server) accept(t *testing.T, peer rawPeer, privateData []byte, cfg *rc.Config) (dcm.Datagram, []byte, func() (*rc.Endpoint, error)) {
	t.Helper()
	ctx := cmtest.Context(t)
	req, err := s.listener.Next(ctx)
	require.NoError(t, err)
	accepted := cmtest.Go(func() (*rc.Endpoint, error) { return req.Accept(ctx, privateData, cfg) })
	reply, b := peer.await(dcm.OpReply)
	return reply, b, accepted
}

// The first capture, with the numbers that the device and the listener choose put in.
func TestListenerSendsTheCapturedBytes(t *testing.T) {
	ctx, link := start(t)
	s, peer := serve(t, link, ucm.Config{}), newRawPeer(t, link)
	var reply dcm.Datagram
	captured := func(i int) []byte {
		m := ucmwire.Captures()[0].Messages[i]
		d, err := dcm.DecodeDatagram(m.Bytes)
		require.NoError(t, err)
		dialer, listener := &d.From, &d.To
		if !m.FromDialer {
			dialer, listener = listener, dialer
		}
		dialer.HandshakeQPN, dialer.GID = peer.LocalAddr().QPN(), peer.LocalAddr().GID()
		listener.HandshakeQPN, listener.GID, listener.Port = s.addr.QPN(), s.addr.GID(), uint32(s.addr.Port())
		listener.ID, listener.QPN = reply.From.ID, reply.From.QPN
		return d.Encode()
	}
	peer.sendBytes(s.addr, captured(0))
	reply, got, accepted := s.accept(t, peer, []byte("welcome"), &rc.Config{ReadDepth: 2})
	assert.Equal(t, captured(1), got)
	peer.sendBytes(s.addr, captured(2))
	ep, err := accepted()
	require.NoError(t, err)
	peer.sendBytes(s.addr, captured(3))
	_, got = peer.await(dcm.OpDisconnected)
	assert.Equal(t, captured(4), got)
	assert.Equal(t, io.EOF, errOf(ep.Recv(ctx, nil)))
}

func TestCopiesOfARequestMakeOneQP(t *testing.T) {
	_, link := start(t)
	device.Logic(t)
	s, peer := serve(t, link, ucm.Config{}), newRawPeer(t, link)
	request := peer.requestTo(s.addr, 1)
	repeat := func() {
		for retries := range uint8(3) {
			request.Retries = retries
			peer.send(s.addr, request)
		}
		peer.sync(s.addr)
	}
	repeat()
	reply, _, accepted := s.accept(t, peer, nil, nil)
	repeat()
	peer.send(s.addr, answerTo(reply, dcm.OpReady))
	ep, err := accepted()
	require.NoError(t, err)
	repeat()
	assert.Equal(t, map[cr.State]int{cr.StateConnected: 1}, s.Stats().Handshakes.Records)
	assert.Equal(t, 2, s.Stats().Objects.QPs)

	peer.send(s.addr, answerTo(reply, dcm.OpDisconnect))
	peer.await(dcm.OpDisconnected)
	require.NoError(t, ep.Close())
	repeat()
	wantIdle(t, s.Adapter)
	assert.EqualValues(t, 1, s.Stats().Handshakes.Reaped)
	assert.Equal(t, 1, s.Stats().TimeWait)
}

func TestAnotherQPCannotEndAConnection(t *testing.T) {
	ctx, link := start(t)
	s, peer, stranger := serve(t, link, ucm.Config{}), newRawPeer(t, link), newRawPeer(t, link)
	peer.send(s.addr, peer.requestTo(s.addr, 1))
	reply, _, accepted := s.accept(t, peer, nil, nil)
	peer.send(s.addr, answerTo(reply, dcm.OpReady))
	ep, err := accepted()
	require.NoError(t, err)

	forged := answerTo(reply, dcm.OpDisconnect)
	forged.From.QPN = 0 // an abort, which the clean close below would not hide
	stranger.send(s.addr, forged)
	forged.From.HandshakeQPN = stranger.LocalAddr().QPN()
	stranger.send(s.addr, forged)
	stranger.await(dcm.OpDisconnected)
	assert.EqualValues(t, 2, s.Stats().HandshakeMessagesDropped)
	peer.send(s.addr, answerTo(reply, dcm.OpDisconnect))
	assert.Equal(t, io.EOF, errOf(ep.Recv(ctx, nil)))
}

func TestBadDatagramsAreDroppedAndCounted(t *testing.T) {
	_, link := start(t)
	s, peer, random := serve(t, link, ucm.Config{}), newRawPeer(t, link), rand.NewChaCha8([32]byte{})
	valid := peer.requestTo(s.addr, 1)
	changed := func(change func(*dcm.Datagram)) []byte {
		d := valid
		change(&d)
		return d.Encode()
	}
	bad := [][]byte{
		nil, valid.Encode()[:dcm.HeaderSize-1],
		append(valid.Encode(), make([]byte, dcm.MaxPrivateData+1)...),
		append(valid.Encode(), make([]byte, peer.MaxPayload()-dcm.HeaderSize)...),
		append([]byte{0, 5}, valid.Encode()[2:]...), append([]byte{0, 10}, valid.Encode()[2:]...),
		changed(func(d *dcm.Datagram) { d.Op = 99 }),
		changed(func(d *dcm.Datagram) { d.From.LID = 0xc000 }),
		changed(func(d *dcm.Datagram) { d.Op, d.To.ID = dcm.OpReady, 1<<32-1 }),
		changed(func(d *dcm.Datagram) { d.Op, d.To.ID = dcm.OpReject, 1<<31 }),
	}
	for range 100 {
		b := make([]byte, random.Uint64()%uint64(peer.MaxPayload()))
		_, _ = random.Read(b)
		bad = append(bad, b)
	}
	for _, b := range bad {
		peer.sendBytes(s.addr, b)
	}
	peer.sync(s.addr)
	assert.EqualValues(t, len(bad), s.Stats().HandshakeMessagesDropped)
	assert.Empty(t, s.Stats().Handshakes.Records)
	s.connect(t, open(t, link.Name, ucm.Config{}), s.literal)
}

func TestGoodStreamStartsBesideHundredsOfStalledOnes(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	a, peer, buffers := open(t, link.Name, ucm.Config{}), newRawPeer(t, link), &rc.StreamConfig{ReadBuffer: 4096, WriteBuffer: 4096}
	l, err := a.ListenStream(cmtest.AnyPort(link.Addr), buffers)
	require.NoError(t, err)
	addr := l.Addr().(ucm.Addr)
	for id := range uint32(520) {
		peer.send(addr, peer.requestTo(addr, id+1))
		cmtest.Eventually(t, "the queue has room", func() bool {
			s := a.Stats().Handshakes
			return s.Records[cr.StateAcceptingData]+s.Records[cr.StateAccepted]+int(s.HandshakesFailed)+100 > int(id)
		})
	}
	require.NoError(t, errOf(open(t, link.Name, ucm.Config{}).DialStream(ctx, addr.String(), buffers)))
	require.NoError(t, errOf(l.Accept()))
	assert.NotZero(t, a.Stats().Handshakes.Records[cr.StateAcceptingData], "older requests that the good one has overtaken")
}

func TestGoodClientConnectsDuringAFlood(t *testing.T) {
	const limit, flood = 16, 600
	ctx, link := start(t)
	device.Logic(t)
	s, peer, client := serve(t, link, ucm.Config{MaxPending: limit}), newRawPeer(t, link), open(t, link.Name, ucm.Config{})
	for id := range uint32(flood) {
		if peer.send(s.addr, peer.requestTo(s.addr, id+1)); id%100 == 99 {
			peer.sync(s.addr) // so that the device drops none uncounted
		}
	}
	stats := s.Stats()
	assert.Equal(t, map[cr.State]int{cr.StateAcceptingData: limit}, stats.Handshakes.Records)
	assert.EqualValues(t, flood-limit, stats.HandshakeMessagesDropped)
	assert.Equal(t, 1, stats.Objects.QPs)

	flooding, stop := context.WithCancel(ctx)
	flooded := cmtest.Go(func() (id uint32, _ error) {
		for id = flood + 1; flooding.Err() == nil; id++ {
			peer.send(s.addr, peer.requestTo(s.addr, id))
		}
		return id, nil
	})
	defer func() { stop(); _, _ = flooded() }()
	dialed := cmtest.Go(func() (*rc.Endpoint, error) { return client.Dial(ctx, s.hostPort, []byte("good"), small) })
	cmtest.Eventually(t, "the good request displaces one", func() bool { return s.Stats().Handshakes.HandshakesFailed > 0 })
	require.NoError(t, errOf(s.listener.Next(ctx)))
	req, err := s.listener.Next(ctx)
	require.NoError(t, err)
	require.Equal(t, "good", string(req.PrivateData()), "it waits behind one request of the flood")
	require.NoError(t, errOf(req.Accept(ctx, nil, small)))
	assert.NoError(t, errOf(dialed()))
}
