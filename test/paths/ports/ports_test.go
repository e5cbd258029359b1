// Package ports_test checks the choice of port and GID on the kinds of port that only the model has.
package ports_test

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

var managers = []cmtest.Manager{cmtest.SCM, cmtest.UCM}

// onModel runs test under a model of its own.
func onModel(t *testing.T, config model.Config, test func([]model.Device)) {
	t.Helper()
	if model.Enter(t, config) {
		devices, err := model.Devices()
		require.NoError(t, err)
		test(devices)
	}
}

// between returns a host that dials from one device to a listener on the other, which is at ip.
func between(t *testing.T, m cmtest.Manager, from, to model.Device, ip netip.Addr) *cmtest.Host {
	t.Helper()
	server := m.NewHostOn(t, device.Link{Name: to.Name}, ip, cmtest.Options{})
	client := m.NewHostOn(t, device.Link{Name: from.Name}, ip, cmtest.Options{})
	_, port, err := net.SplitHostPort(cmtest.HostPort(server.Address))
	require.NoError(t, err)
	client.Listener, client.Address = server.Listener, net.JoinHostPort(ip.String(), port)
	return client
}

func TestAnAddressLeadsToItsDeviceAndPort(t *testing.T) {
	onModel(t, model.Config{TwoPorts: true, Devices: []model.LinkLayer{model.RoCE, model.InfiniBand, model.InfiniBand}}, func(devices []model.Device) {
		for _, d := range devices {
			for i, port := range d.Ports {
				for _, ip := range []netip.Addr{port.Addr, port.Addr6} {
					a, err := scm.OpenFor(t.Context(), netip.AddrPortFrom(ip, 1).String(), nil)
					require.NoError(t, err, ip)
					assert.Equal(t, fmt.Sprint(d.Name, "/", i+1), fmt.Sprint(a.Device().Name(), "/", a.Port()), ip)
					l, err := a.Manager().Listen(cmtest.AnyPort(ip))
					require.NoError(t, err, ip)
					dialer, _ := (&cmtest.Host{Adapter: a.Manager(), Listener: l, Address: l.Addr().String()}).Pair(t, nil, nil)
					assert.Equal(t, i+1, dialer.Info().Path.Port, ip)
					assert.Equal(t, port.LID, dialer.Info().Path.LID, ip)
					require.NoError(t, a.Close())
				}
			}
		}
	})
}

func TestInfiniBandHasAGRHOnlyWhereAPortNeedsOne(t *testing.T) {
	for name, needed := range map[string]bool{"physical": false, "virtual": true} {
		t.Run(name, func(t *testing.T) {
			onModel(t, model.Config{VirtualFunction: needed, Devices: []model.LinkLayer{model.InfiniBand, model.InfiniBand}}, func(devices []model.Device) {
				for _, m := range managers {
					client := between(t, m, devices[0], devices[1], devices[1].Ports[0].Addr)
					dialer, accepted := client.Pair(t, nil, nil)
					for i, path := range []uverbs.Path{accepted.Info().Path, dialer.Info().Path} {
						assert.Equal(t, devices[i].Ports[0].LID, path.LID, m.Name)
						assert.Equal(t, needed, path.GID != uverbs.GID{}, m.Name)
						assert.Zero(t, path.GIDIndex, "%s: the other slots are empty", m.Name)
					}
				}
			})
		})
	}
}

func TestRoCEv1ServesOnlyOnAPortWithoutV2(t *testing.T) {
	for name, want := range map[string]uverbs.GIDType{"v1": uverbs.GIDTypeRoCEv1, "both": uverbs.GIDTypeRoCEv2} {
		t.Run(name, func(t *testing.T) {
			onModel(t, model.Config{RoCEv1Only: want == uverbs.GIDTypeRoCEv1, Devices: []model.LinkLayer{model.RoCE}}, func(devices []model.Device) {
				for _, m := range managers {
					for _, ip := range []netip.Addr{devices[0].Ports[0].Addr, netip.MustParseAddr("127.0.0.1")} {
						client := between(t, m, devices[0], devices[0], ip)
						dialer, accepted := client.Pair(t, nil, nil)
						for _, index := range []int{dialer.Info().Path.GIDIndex, accepted.Info().Path.GIDIndex} {
							source, err := client.Device().GID(1, index)
							require.NoError(t, err)
							assert.Equal(t, want, source.Type, "%s by %v", m.Name, ip)
						}
					}
				}
			})
		})
	}
}
