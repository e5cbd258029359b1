package cma_test

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/ud"
)

var group = netip.MustParseAddr("239.71.0.2")

func TestAGroupReachesItsMembersUntilTheyLeave(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	join := func(u *ud.Endpoint) *cma.Membership {
		m, err := r.JoinMulticast(r.ctx, u, group)
		require.NoError(t, err)
		return m
	}
	hears := func(u *ud.Endpoint, want string) {
		t.Helper()
		got := make([]byte, 16)
		n, _, err := u.RecvFrom(r.ctx, got)
		require.NoError(t, err)
		assert.Equal(t, want, string(got[:n]))
	}
	stays, leaves := r.newUD(nil), r.newUD(nil)
	kept, first, second := join(stays), join(leaves), join(leaves)
	assert.Equal(t, group, kept.Addr().GID().Addr())

	require.NoError(t, errors.Join(first.Close(), first.Close()))
	require.NoError(t, stays.SendTo(r.ctx, []byte("both"), kept.Addr()))
	hears(stays, "both")
	hears(leaves, "both")

	require.NoError(t, second.Close())
	assert.Zero(t, leaves.Stats().Peers, "the group's records")
	require.NoError(t, stays.SendTo(r.ctx, []byte("one"), kept.Addr()))
	hears(stays, "one")
	require.NoError(t, stays.SendTo(r.ctx, []byte("direct"), leaves.LocalAddr()))
	hears(leaves, "direct")

	// checkSettles sees that this frees the cm_id that is left.
	require.NoError(t, errors.Join(stays.Close(), leaves.Close()))
}

func TestADatagramToAGroupLeavesItsSendersRecordAlone(t *testing.T) {
	r := newRig(t, nil)
	sender, member := r.newUD(nil), r.newUD(nil)
	m, err := r.JoinMulticast(r.ctx, member, group)
	require.NoError(t, err)
	require.NoError(t, member.SendTo(r.ctx, nil, sender.LocalAddr()))
	require.NoError(t, sender.SendTo(r.ctx, nil, m.Addr()))
	_, from, err := member.RecvFrom(r.ctx, nil)
	require.NoError(t, err)
	assert.Equal(t, sender.LocalAddr(), from)
	assert.Equal(t, 2, member.Stats().Peers, "the group and the sender")
}

func TestAJoinThatCannotWorkSaysWhy(t *testing.T) {
	r := newRig(t, nil)
	r.checkSettles()
	u, closed := r.newUD(nil), r.newUD(nil)
	require.NoError(t, closed.Close())
	checkError(t, errorOf(r.JoinMulticast(r.ctx, u, r.link.Addr)), os.ErrInvalid, "224.0.0.0/4")
	checkError(t, errorOf(r.JoinMulticast(r.ctx, u, netip.MustParseAddr("ff0e::71:2"))), errors.ErrUnsupported, "only IPv4")
	checkError(t, errorOf(r.JoinMulticast(r.ctx, r.newUD(&ud.Config{QKey: 5}), group)), os.ErrInvalid, "Q_Key")
	checkError(t, errorOf(r.JoinMulticast(r.ctx, nil, group)), os.ErrInvalid, "not from this adapter")
	checkError(t, errorOf(r.JoinMulticast(r.ctx, closed, group)), net.ErrClosed, "UD endpoint")
}
