package rc_test

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/uverbs"
)

// measure times step, which moves so many bytes.
func measure(b *testing.B, bytes int, step func() error) {
	b.ReportAllocs()
	b.SetBytes(int64(bytes))
	for b.Loop() {
		if err := step(); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, mode := range []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitPoll, uverbs.WaitSleep} {
		b.Run(mode.String(), func(b *testing.B) {
			ctx, cfg, p := b.Context(), &rc.Config{Wait: mode}, make([]byte, 64)
			near, far := cmtest.SCM.NewHost(b).Pair(b, cfg, cfg)
			echoed := start(func() error { return echoMessages(ctx, far) })
			measure(b, 2*len(p), func() error { return errors.Join(near.Send(ctx, p), errOf(near.Recv(ctx, p))) })
			require.NoError(b, errors.Join(near.Close(), echoed()))
		})
	}
}

func BenchmarkSend(b *testing.B) {
	for _, size := range []int{64, 4096} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			ctx, p := b.Context(), make([]byte, size)
			near, far := cmtest.SCM.NewHost(b).Pair(b, nil, &rc.Config{RecvDepth: 511})
			drained := start(func() (err error) {
				for p := make([]byte, size); err == nil; {
					_, err = far.Recv(ctx, p)
				}
				return err
			})
			measure(b, size, func() error { return near.Send(ctx, p) })
			require.NoError(b, near.Close())
			require.ErrorIs(b, drained(), io.EOF)
		})
	}
}

func BenchmarkPost(b *testing.B) {
	fetchAdd := func(old rc.Buffer, remote rc.Remote, offset int) rc.Op { return rc.FetchAddOp(old, remote, offset, 1) }
	for _, c := range []struct {
		name        string
		op          func(rc.Buffer, rc.Remote, int) rc.Op
		size, batch int
	}{
		{"write", rc.WriteOp, 64, 1}, {"write", rc.WriteOp, 64, 32}, {"write", rc.WriteOp, 64 << 10, 8},
		{"read", rc.ReadOp, 64, 1}, {"read", rc.ReadOp, 64 << 10, 8}, {"atomic", fetchAdd, 8, 1},
	} {
		b.Run(fmt.Sprintf("%s/%dx%d", c.name, c.batch, c.size), func(b *testing.B) {
			ctx := b.Context()
			near, far := cmtest.SCM.NewHost(b).Pair(b, &rc.Config{SendDepth: 63}, nil)
			op := c.op(register(b, near, make([]byte, c.size)), share(b, far, make([]byte, c.size), anyAccess), 0)
			ops := slices.Repeat([]rc.Op{op}, c.batch)
			measure(b, c.size*c.batch, func() error { return postAndWait(ctx, near, ops...) })
		})
	}
}

func BenchmarkStreamRoundTrip(b *testing.B) {
	near, far := cmtest.SCM.NewHost(b).StreamPair(b, nil)
	echoed, p := start(func() error { return errOf(io.Copy(far, far)) }), make([]byte, 64)
	measure(b, 2*len(p), func() error { return errors.Join(errOf(near.Write(p)), errOf(io.ReadFull(near, p))) })
	require.NoError(b, errors.Join(near.Close(), echoed()))
}

func BenchmarkStreamWrite(b *testing.B) {
	near, far := cmtest.SCM.NewHost(b).StreamPair(b, nil)
	drained, p := start(func() error { return errOf(io.Copy(io.Discard, far)) }), make([]byte, 64<<10)
	measure(b, len(p), func() error { return errOf(near.Write(p)) })
	require.NoError(b, errors.Join(near.Close(), drained()))
}

func BenchmarkLongWrite(b *testing.B) {
	const size = 1 << 20
	near, far := cmtest.SCM.NewHost(b).Pair(b, nil, nil)
	buf, remote := register(b, near, make([]byte, size)), share(b, far, make([]byte, size), rc.RemoteWrite)
	measure(b, size, func() error { return near.Write(b.Context(), buf, remote, 0) })
}
