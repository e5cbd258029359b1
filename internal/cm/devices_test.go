package cm_test

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestADialToAnotherDevicesAddressIsRefusedWithBothNames(t *testing.T) {
	device.OnlyRXE(t, "it needs two devices with no route between them")
	other := rxe.NewLink(t, nil)
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		server, client := m.NewHost(t), hostOn(t, m, other.Link)
		l, err := server.Listen(":0")
		require.NoError(t, err)
		_, port, err := net.SplitHostPort(cmtest.HostPort(l.Addr().String()))
		require.NoError(t, err)
		ctx, cancel := context.WithCancel(cmtest.Context(t))
		answered := cmtest.Go(func() (*rc.Endpoint, error) {
			req, err := l.Next(ctx)
			if err != nil {
				return nil, err
			}
			return req.Accept(ctx, nil, nil)
		})
		_, err = client.Dial(ctx, net.JoinHostPort(other.Addr.String(), port), nil, nil)
		cancel()
		assert.Error(t, errOf(answered()))
		var reject *cr.RejectError
		require.ErrorAs(t, err, &reject)
		assert.Contains(t, reject.Reason, server.Link.Name)
		assert.Contains(t, reject.Reason, other.Name)
	})
}
