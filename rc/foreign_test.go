package rc_test

import (
	"context"
	"encoding/binary"
	"encoding/hex"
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
	"github.com/purerdma/purerdma/uverbs"
)

const (
	finBit   = 1 << 31
	oneFrame = 1 << 23
)

// foreign is a stream's client written from docs/stream.md, on a plain endpoint.
type foreign struct {
	t    *testing.T
	ctx  context.Context
	e    *rc.Endpoint
	ring []byte
	// What the server's hello said, and the server's side of the stream.
	hello  []byte
	theirs rc.Remote
	server net.Conn
}

func dialForeign(t *testing.T, ctx context.Context, h *cmtest.Host, l net.Listener) *foreign {
	t.Helper()
	e, err := h.Dial(ctx, l.Addr().String(), nil, nil)
	require.NoError(t, err)
	f := &foreign{t: t, ctx: ctx, e: e, ring: make([]byte, 4096), hello: make([]byte, 24)}
	ours, be := share(t, e, f.ring, rc.RemoteWrite), binary.BigEndian
	require.NoError(t, e.Send(ctx, be.AppendUint64(be.AppendUint32([]byte("PRDS\x01\x01\x00\x08\x00\x00\x10\x00"), ours.Key()), ours.Addr())))
	require.NoError(t, errOf(e.Recv(ctx, f.hello)))
	f.theirs = forge(t, be.Uint64(f.hello[16:]), be.Uint32(f.hello[12:]), 1<<20)
	f.server, err = l.Accept()
	require.NoError(t, err)
	require.NoError(t, f.server.SetDeadline(time.Now().Add(cmtest.Patience)))
	return f
}

func (f *foreign) frame(offset int, data []byte, header uint32) {
	f.t.Helper()
	var buf rc.Buffer
	if len(data) > 0 {
		buf = register(f.t, f.e, data)
	}
	require.NoError(f.t, f.e.WriteImm(f.ctx, buf, f.theirs, offset, header))
}

func (f *foreign) wantFrame(length int, header uint32) {
	f.t.Helper()
	m, err := f.e.RecvMessage(f.ctx, nil)
	require.NoError(f.t, err)
	require.Equal(f.t, rc.Message{IsWrite: true, Written: length, HasImm: true, Imm: header}, m)
}

func TestTheWireHoldsTheDocumentedFraming(t *testing.T) {
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		f := dialForeign(t, ctx, h, listenStream(t, h, tinyStream))
		assert.Equal(t, "50524453"+"01"+"02"+"007d"+"00001000", hex.EncodeToString(f.hello[:12]))
		f.frame(0, []byte("ping"), 0)
		wantRead(t, f.server, []byte("ping"))
		require.NoError(t, errOf(f.server.Write([]byte("pong!"))))
		f.wantFrame(5, 0x00800004)
		wantBytes(t, f.ring[:5], []byte("pong!"))

		// A third of the ring earns a frame of its own.
		f.frame(4, noise(1, 2000), 0x00800005)
		wantRead(t, f.server, noise(1, 2000))
		f.wantFrame(0, 0x008007d0)

		// A write is cut at the ring's end.
		require.NoError(t, errOf(f.server.Write(noise(2, 4096))))
		f.wantFrame(2048, 0)
		f.wantFrame(2043, 0)
		f.wantFrame(5, 0)
		wantBytes(t, slices.Concat(f.ring[5:], f.ring[:5]), noise(2, 4096))

		f.frame(2004, []byte("bye"), finBit)
		wantRead(t, f.server, []byte("bye"))
		wantEOF(t, f.server)
		require.NoError(t, f.server.Close())
		f.wantFrame(0, 0x80000003)
		require.ErrorIs(t, errOf(f.e.Recv(ctx, nil)), io.EOF)
	})
}

func TestAStreamWithoutItsFINIsTruncated(t *testing.T) {
	device.Logic(t)
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		f := dialForeign(t, ctx, h, listenStream(t, h, nil))
		f.frame(0, []byte("half"), 0)
		require.NoError(t, f.e.Close())
		got, err := io.ReadAll(f.server)
		wantBytes(t, got, []byte("half"))
		wantOpError(t, err, "read", io.ErrUnexpectedEOF)
	})
}

func TestAPeerThatBreaksTheFramingLosesTheConnection(t *testing.T) {
	device.Logic(t)
	cases := []struct {
		name, word string
		misbehave  func(f *foreign)
	}{
		{"message", "no frame", func(f *foreign) { require.NoError(f.t, f.e.SendImm(f.ctx, []byte("text"), 0)) }},
		{"false length", "overruns", func(f *foreign) { f.frame(0, append([]byte("good"), noise(1, 4089)...), 0) }},
		{"false byte credit", "more than were sent", func(f *foreign) { f.frame(0, nil, 1) }},
		{"false frame credit", "more than were sent", func(f *foreign) { f.frame(0, nil, oneFrame) }},
		{"data after FIN", "after its FIN", func(f *foreign) { f.frame(0, nil, finBit); f.frame(4, []byte("x"), 0) }},
		{"second FIN", "after its FIN", func(f *foreign) { f.frame(0, nil, finBit); f.frame(0, nil, finBit) }},
		{"frames without credit", "without credit", func(f *foreign) {
			require.NoError(f.t, postAndWait(f.ctx, f.e, slices.Repeat([]rc.Op{rc.WriteOp(rc.Buffer{}, f.theirs, 0).WithImm(0)}, 125)...))
		}},
	}
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		l := listenStream(t, h, tinyStream)
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				f := dialForeign(t, ctx, h, l)
				f.frame(0, []byte("good"), 0)
				c.misbehave(f)
				require.NoError(t, f.e.Flush(ctx))
				err := errOf(f.server.Write([]byte("x")))
				wantOpError(t, err, "write", rc.ErrFraming)
				cmtest.WantError(t, err, rc.ErrFraming, c.word)
				got, _ := io.ReadAll(f.server)
				wantBytes(t, got, []byte("good"))
				wantLost(t, errOf(f.e.Recv(ctx, nil)))
			})
		}
	})
}

func TestAStreamOpensNoMemoryButItsRingAndOnlyToWrites(t *testing.T) {
	device.OneKernel(t, "it is slow")
	ctx, h := oneHost(t)
	l := listenStream(t, h, tinyStream)
	neighbour := dialForeign(t, ctx, h, l)
	for name, op := range map[string]func(rc.Buffer, rc.Remote) rc.Op{
		"write past the ring":   func(buf rc.Buffer, ring rc.Remote) rc.Op { return rc.WriteOp(buf, ring, 4090).WithImm(0) },
		"read of the ring":      func(buf rc.Buffer, ring rc.Remote) rc.Op { return rc.ReadOp(buf, ring, 0) },
		"another stream's ring": func(buf rc.Buffer, _ rc.Remote) rc.Op { return rc.WriteOp(buf, neighbour.theirs, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			f := dialForeign(t, ctx, h, l)
			require.ErrorIs(t, postAndWait(ctx, f.e, op(register(t, f.e, noise(1, 8)), f.theirs)), uverbs.StatusRemoteAccess)
			got, err := io.ReadAll(f.server)
			require.Error(t, err)
			assert.Empty(t, got)
		})
	}
}

func TestDialStreamSaysWhenThePeerIsNoStream(t *testing.T) {
	device.Logic(t)
	cases := []struct {
		name  string
		serve func(context.Context, *rc.Endpoint) error
		cfg   *rc.StreamConfig
		want  error
	}{
		{"echo", echoMessages, nil, rc.ErrFraming},
		{"silent", func(context.Context, *rc.Endpoint) error { return nil }, &rc.StreamConfig{HelloTimeout: 30 * time.Millisecond}, os.ErrDeadlineExceeded},
		{"talks", func(ctx context.Context, e *rc.Endpoint) error { return e.Send(ctx, []byte("220 ready")) }, nil, rc.ErrFraming},
		{"closes", func(ctx context.Context, e *rc.Endpoint) error {
			return errors.Join(errOf(e.Recv(ctx, make([]byte, 24))), e.Close())
		}, nil, rc.ErrPeerClosed},
	}
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				served := start(func() error {
					req, err := h.Listener.Next(ctx)
					if err != nil {
						return err
					}
					e, err := req.Accept(ctx, nil, nil)
					if err != nil {
						return err
					}
					return c.serve(ctx, e)
				})
				_, err := h.DialStream(ctx, h.Address, c.cfg)
				require.ErrorIs(t, err, c.want)
				assert.NotErrorIs(t, err, io.EOF, "it passes for the end of a stream")
				_ = served() // the dialer may have hung up on it
			})
		}
	})
}
