package hosts_test

import (
	"errors"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func TestWhichLossesStrandAGID(t *testing.T) {
	address := netip.MustParseAddr("10.78.0.1")
	link := rxe.NewLink(t, &rxe.LinkConfig{Addrs: []netip.Prefix{netip.PrefixFrom(address, 24)}})
	a := open(t, link.Name, nil)
	picker, index := &route.Picker{Device: a.Device(), Port: 1}, indexOf(t, a.Device(), address)
	want := func(stranded bool, when string) {
		t.Helper()
		assert.Equal(t, stranded, picker.Stranded(index), "%s, Stranded is %t", when, !stranded)
	}
	want(false, "on a sound link")
	require.NoError(t, link.Down())
	want(true, "with the interface set down")
	require.NoError(t, link.Up())
	want(false, "with the interface up again")

	require.NoError(t, os.WriteFile("/sys/class/net/"+link.Netdev+"/carrier", []byte("0"), 0))
	cmtest.Eventually(t, "the port is down", func() bool { return errors.Is(picker.CheckPort(), uverbs.ErrPortDown) })
	want(false, "without a carrier")

	require.NoError(t, netlink.AddrDel(netdev(t, link.Netdev), subnet(address)))
	awaitNoGID(t, a, address)
	want(true, "without the address")
}
