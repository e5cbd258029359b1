package cm_test

import (
	"context"
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// closesGroup closes the group just after the handshake is complete.
type closesGroup struct {
	cm.Handshake
	group *rc.Group
}

func (h closesGroup) Confirm() error { return errors.Join(h.Handshake.Confirm(), h.group.Close()) }

func TestAMemberThatClosesBeforeItsDialReturnsIsNotListed(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	ctx, h := cmtest.Context(t), cmtest.SCM.NewHost(t)
	group, err := rc.NewGroup(h.PD(), nil)
	require.NoError(t, err)
	accepted := cmtest.Go(func() (*rc.Endpoint, error) {
		req, err := h.Listener.Next(ctx)
		if err != nil {
			return nil, err
		}
		return req.Accept(ctx, nil, nil)
	})
	member, err := cm.DialWith(ctx, h.Adapter, &rc.Config{Group: group},
		func(ctx context.Context, transport cm.Transport, local cm.Offer) (cm.Handshake, error) {
			handshake, err := transport.Dial(ctx, h.Address, local)
			return closesGroup{handshake, group}, err
		})
	require.NoError(t, err)
	require.ErrorIs(t, member.Err(), net.ErrClosed)
	other, err := accepted()
	require.NoError(t, err)
	require.NoError(t, other.Close())

	assert.Empty(t, h.Connections())
	assert.EqualValues(t, 2, h.Stats().Connections, "both ends were connected")
}
