package hosts_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

const managementAddr = "192.168.78.1"

// withManagementNetwork adds an interface that has no RDMA device.
func withManagementNetwork(b *box) {
	require.NoError(b.t, addInterface(dummy("mgmt0"), netip.MustParseAddr(managementAddr)))
	b.t.Cleanup(func() { require.NoError(b.t, netlink.LinkDel(dummy("mgmt0"))) })
}

func withSecondDevice(b *box) { b.pass(b.addLink(nil).Link, "") }

// withHostsFile names the last link.
func withHostsFile(b *box) {
	link := b.links[len(b.links)-1]
	require.NoError(b.t, os.Mkdir(b.root+"/etc", 0o755))
	text := fmt.Appendf(nil, "%v db1\n%v db1 db6\n%s multi\n%v multi\n", link.Addr, link.Addr6, managementAddr, link.Addr6)
	require.NoError(b.t, os.WriteFile(b.root+"/etc/hosts", text, 0o644))
}

func expectServedBy(t *testing.T, link rxe.Link, hosts ...string) {
	t.Helper()
	for _, host := range hosts {
		a, err := scm.OpenFor(cmtest.Context(t), net.JoinHostPort(host, "1"), nil)
		if err == nil {
			got := a.Device().Name()
			assert.Equal(t, link.Name, got, "%q leads to %s, want %s", host, got, link.Name)
			err = errors.Join(exchange(t, a, a, host), a.Close())
		}
		assert.NoError(t, err, "%q: %v", host, err)
	}
}

func TestAddresses(t *testing.T) {
	sameOnEveryKernel(t)
	runSituations(t, []situation{
		{"with one device", []fitting{asNobody, withManagementNetwork}, func(t *testing.T, links []rxe.Link) {
			expectServedBy(t, links[0], "localhost", "", "::1", "::ffff:"+links[0].Addr.String(), managementAddr)
		}},
		{"with two devices", []fitting{asNobody, withManagementNetwork, withSecondDevice, withHostsFile},
			func(t *testing.T, links []rxe.Link) {
				second := links[1]
				iface, err := net.InterfaceByName(second.Netdev)
				require.NoError(t, err)
				expectServedBy(t, links[0], links[0].LinkLocal.String())
				expectServedBy(t, second, "db1", "db6", "multi", second.LinkLocal.WithZone(strconv.Itoa(iface.Index)).String())
				for host, source := range map[string]string{"localhost": "127.0.0.1", managementAddr: managementAddr} {
					_, err := scm.OpenFor(t.Context(), host+":1", nil)
					expect(t, err, os.ErrInvalid, "leaves from "+source+", on an interface with no usable RDMA device",
						"name one of "+links[0].Name+", "+second.Name)
				}
				a := open(t, second.Name, nil)
				require.NoError(t, exchange(t, a, a, managementAddr))
			}},
		{"that lead nowhere", []fitting{asNobody}, func(t *testing.T, _ []rxe.Link) {
			a, ctx := open(t, "", nil), cmtest.Context(t)
			everyUse := func(address string) []error {
				_, forErr := scm.OpenFor(ctx, address, nil)
				_, dialErr := a.Dial(ctx, address, nil, nil)
				_, listenErr := a.Listen(address)
				return []error{forErr, dialErr, listenErr}
			}
			for _, err := range everyUse("[fe80::1]:7000") {
				expect(t, err, os.ErrInvalid, "needs its interface, as in [fe80::1%eth0]:7000")
			}
			for _, err := range everyUse("[fe80::1%eth9]:7000") {
				expect(t, err, unix.ENODEV, `zone "eth9"`)
			}
			for _, err := range everyUse("10.71.0.1") {
				expectType[*net.AddrError](t, err, "missing port", "write host:port")
			}
			for _, err := range everyUse("db1:7000") {
				expectType[*net.DNSError](t, err, "lookup db1", "there is no /etc/resolv.conf", "use an IP address")
			}
			errs := everyUse("10.79.0.1:7000")
			expect(t, errs[0], unix.ENETUNREACH, "route to 10.79.0.1")
			expect(t, errs[1], unix.ENETUNREACH, "10.79.0.1")
			expect(t, errs[2], unix.EADDRNOTAVAIL, "10.79.0.1", "no interface of this network namespace has")
		}},
	})
}

func expectType[E error](t *testing.T, err error, words ...string) {
	t.Helper()
	cause, ok := errors.AsType[E](err)
	require.True(t, ok, "got %v, want a %T", err, cause)
	expect(t, err, cause, words...)
}
