package platform_test

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rdmanet"
	"github.com/purerdma/purerdma/uverbs"
)

func TestRdmanetIsTCPOnAHostWithNoRDMA(t *testing.T) {
	if _, err := uverbs.Devices(); err == nil {
		t.Skip("this host has an RDMA device")
	}
	before := rdmanet.ReadStats().Fallbacks.NoDevice
	l, err := rdmanet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	client, err := rdmanet.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	server, err := l.Accept()
	require.NoError(t, err)
	defer server.Close()
	assert.IsType(t, new(net.TCPConn), client)
	assert.Equal(t, client.LocalAddr(), server.RemoteAddr())
	assert.Equal(t, rdmanet.Fallbacks{NoDevice: before + 1}, rdmanet.ReadStats().Fallbacks)
	assert.ErrorIs(t, errorOf((&rdmanet.Dialer{RequireRDMA: true}).Dial("tcp", l.Addr().String())), uverbs.ErrUnavailable)
}
