package interop_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// In each round the client tells of a source, which the server reads, and then of
// a sink, which the server writes the same text to. The server answers both. All
// four messages are an address, a key and a length, in network order.
const (
	rpingRounds      = 10
	rpingSize        = 3000
	rpingMessageSize = 16
)

func eachFamily(t *testing.T, test func(t *testing.T, ipv6 bool)) {
	t.Run("IPv4", func(t *testing.T) { test(t, false) })
	t.Run("IPv6", func(t *testing.T) {
		device.OneKernel(t, "IPv4 runs on each")
		test(t, true)
	})
}

// rpingText returns what rping's client sends in a round.
func rpingText(round int) []byte {
	const first, letters = 'A', 'z' - 'A' + 1
	text := fmt.Appendf(nil, "rdma-ping-%d: ", round)
	for i := round; len(text) < rpingSize-1; i++ {
		text = append(text, byte(first+i%letters))
	}
	return append(text, 0)
}

func (r *rdmacmRig) recvRping(ep *rc.Endpoint) []byte {
	r.t.Helper()
	message := make([]byte, 64)
	n, err := ep.Recv(r.ctx, message)
	require.NoError(r.t, err)
	require.Equal(r.t, rpingMessageSize, n)
	return message
}

func TestRpingDialsGo(t *testing.T) {
	eachFamily(t, func(t *testing.T, ipv6 bool) {
		r := newRdmacmRig(t, "rping", "0", ipv6)
		// With -V it fails unless the sink equals the source.
		finish := r.start("-c", "-V", "-v", "-a", r.host, "-p", r.port, "-C", strconv.Itoa(rpingRounds), "-S", strconv.Itoa(rpingSize))
		ep, err := r.next().Accept(r.ctx, nil, nil)
		require.NoError(t, err)
		region, err := ep.Register(make([]byte, rpingSize))
		require.NoError(t, err)
		buf, be := region.Buffer(), binary.BigEndian
		for round := range rpingRounds {
			for _, access := range []rc.Access{rc.RemoteRead, rc.RemoteWrite} {
				told := r.recvRping(ep)
				remote, err := rc.NewRemote(be.Uint64(told), be.Uint32(told[8:]), int(be.Uint32(told[12:])), access)
				require.NoError(t, err)
				transfer := ep.Read
				if access == rc.RemoteWrite {
					transfer = ep.Write
				}
				require.NoError(t, transfer(r.ctx, buf, remote, 0))
				require.NoError(t, ep.Send(r.ctx, make([]byte, rpingMessageSize)))
			}
			require.True(t, bytes.Equal(buf.Bytes(), rpingText(round)), "round %d read %q", round, buf.Bytes())
		}
		_, err = ep.Recv(r.ctx, nil)
		assert.Same(t, io.EOF, err)
		finish(fmt.Sprintf("ping data: rdma-ping-%d: ", rpingRounds-1))
	})
}

func TestGoDialsRping(t *testing.T) {
	eachFamily(t, func(t *testing.T, ipv6 bool) {
		r := newRdmacmRig(t, "rping", "0", ipv6)
		require.NoError(t, r.listener.Close())
		finish := r.start("-s", "-V", "-v", "-a", r.host, "-p", r.port, "-S", strconv.Itoa(rpingSize))
		ep := dialOnceListening(r, func(address string) (*rc.Endpoint, error) { return r.Dial(r.ctx, address, nil, nil) })
		source, sink, be := make([]byte, rpingSize), make([]byte, rpingSize), binary.BigEndian
		readable, err := ep.Share(source, rc.RemoteRead)
		require.NoError(t, err)
		writable, err := ep.Share(sink, rc.RemoteWrite)
		require.NoError(t, err)
		for round := range rpingRounds {
			copy(source, rpingText(round))
			for _, remote := range []rc.Remote{readable.Remote(), writable.Remote()} {
				message := be.AppendUint32(be.AppendUint64(nil, remote.Addr()), remote.Key())
				require.NoError(t, ep.Send(r.ctx, be.AppendUint32(message, rpingSize)))
				r.recvRping(ep)
			}
			require.True(t, bytes.Equal(sink, source), "round %d wrote %q", round, sink)
		}
		require.NoError(t, ep.Close())
		finish("server ping data: " + string(rpingText(rpingRounds - 1)[:rpingSize-1]))
	})
}
