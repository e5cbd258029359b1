package paths_test

import (
	"errors"
	"fmt"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// greet has the kernel learn a neighbour. On a veth pair, rdma_cm's first look-up of one takes its whole timeout.
func greet(t *testing.T, host string) {
	t.Helper()
	conn, err := net.Dial("udp", net.JoinHostPort(host, "9"))
	require.NoError(t, err)
	_, err = conn.Write([]byte{0})
	require.NoError(t, errors.Join(err, conn.Close()))
}

func TestAVLANsMTUHoldsOnAPortWithALargerOne(t *testing.T) {
	twoHosts(t, "9000", vlan("7", "1500", "1500"), "addr add fd07::1/64 dev s0.7 nodad", "addr add fd07::2/64 dev c0.7 nodad",
		"route add fd07::1 dev c0.7 src fd07::2 table 500", "route add fd07::2 dev s0.7 src fd07::1 table 500")
	greet(t, "10.7.0.1")
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		server, client := open(t, m, "srv", "10.7.0.1", "fd07::1"), open(t, m, "cli", "10.7.0.2", "fd07::2")
		assert.EqualValues(t, 1024, everything(t, client, server, "10.7.0.1", "10.7.0.2", "10.7.0.1"))
		if m.Name != "cma" { // over IPv6, rdma_cm refuses a dialer whose address this host has on another interface
			assert.EqualValues(t, 1024, everything(t, client, server, "fd07::1", "fd07::2", "fd07::1"))
		}
		assert.Equal(t, 1024, newUD(t, client).MaxPayload())
	})
}

func TestEachPathHasItsOwnMTU(t *testing.T) {
	device.OneKernel(t, logic)
	twoHosts(t, "9000", vlan("7", "9000", "9000"), vlan("8", "9000", "3000"), vlan("9", "700", "9000"),
		vlan("10", "9000", "9000"), "route replace 10.10.0.1 dev c0.10 src 10.10.0.2 mtu 1500 table 500",
		vlan("11", "9000", "9000"), "route replace 10.11.0.2 dev s0.11 src 10.11.0.1 mtu 1500 table 500")
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		server := open(t, m, "srv", "10.7.0.1", "10.8.0.1", "10.9.0.1", "10.10.0.1", "10.11.0.1")
		client := open(t, m, "cli", "10.7.0.2", "10.8.0.2", "10.9.0.2", "10.10.0.2", "10.11.0.2")
		for id, want := range map[int]int{7: 4096, 8: 2048, 9: 512, 10: 1024, 11: 1024} {
			host := fmt.Sprintf("10.%d.0.1", id)
			greet(t, host)
			if m.Name == "cma" && id > 8 {
				dialErr, acceptErr := refused(t, client, server, host)
				assert.ErrorContains(t, errors.Join(dialErr, acceptErr), fmt.Sprintf("carries %d; lower", want), host)
				continue
			}
			dialer, accepted := connect(t, client, server, host)
			assert.EqualValues(t, want, dialer.MTU, host)
			assert.Equal(t, fmt.Sprintf("10.%d.0.2", id), accepted.Path.GID.String())
		}
		from, to := newUD(t, client), newUD(t, server)
		datagram(t, from, to, addrOf(to, "10.7.0.1"), 4096)
		datagram(t, from, to, addrOf(to, "10.10.0.1"), 1024)
		assert.ErrorIs(t, from.SendTo(cmtest.Context(t), make([]byte, 1025), addrOf(to, "10.10.0.1")), ud.ErrTooLarge)
	})
}

func TestANewMTUHoldsForAnOpenAdapter(t *testing.T) {
	device.OneKernel(t, logic)
	link := rxe.NewLink(t, nil)
	device.CheckLeaks(t)
	a := open(t, cmtest.SCM, link.Name)
	for _, c := range []struct {
		link string
		want uverbs.MTU
	}{{"1500", 1024}, {"9000", 4096}} {
		ip(t, "link set "+link.Netdev+" mtu "+c.link)
		cmtest.Eventually(t, "a connection has the new MTU", func() bool {
			info, _ := connect(t, a, a, link.Addr.String())
			return info.MTU == c.want
		})
	}
}
