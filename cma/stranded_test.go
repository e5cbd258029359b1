package cma_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

// Each cm_id that outlives its address has a last message to send, and cannot.
// Linux 6.1's soft-RoCE loses track of some when several fail at once, and then
// their destruction never ends.
func TestCloseEndsAfterTheAddressHasGone(t *testing.T) {
	const each = 12
	requireLink(t)
	losses := map[string]func(*testing.T, *rxe.ExtraLink){
		"link down": func(t *testing.T, link *rxe.ExtraLink) { require.NoError(t, link.Down()) },
		"link flap": func(t *testing.T, link *rxe.ExtraLink) { require.NoError(t, errors.Join(link.Down(), link.Up())) },
		"address deleted": func(t *testing.T, link *rxe.ExtraLink) {
			iface, err := netlink.LinkByName(link.Netdev)
			require.NoError(t, err)
			require.NoError(t, netlink.AddrDel(iface, &netlink.Addr{IPNet: &net.IPNet{IP: link.Addr.AsSlice(), Mask: net.CIDRMask(24, 32)}}))
			dev, err := uverbs.Open(link.Name, nil)
			require.NoError(t, err)
			defer dev.Close()
			cmtest.Eventually(t, "the GID has gone", func() bool {
				entries, err := dev.GIDs(1)
				require.NoError(t, err)
				return !slices.ContainsFunc(entries, func(e uverbs.GIDEntry) bool { return e.GID.Addr() == link.Addr })
			})
		},
	}
	for name, lose := range losses {
		t.Run(name, func(t *testing.T) {
			if name != "address deleted" {
				device.OnlyFull(t, "each loss takes seconds")
			}
			link := rxe.NewLink(t, nil)
			rxe.CheckLeaks(t)
			var book cmtest.Logbook
			cfg := &cma.Config{Logger: book.Logger()}
			rigs := []*rig{newRigOn(t, link.Link, cfg), newRigOn(t, link.Link, cfg)}
			ctx, cancel := context.WithCancel(rigs[0].ctx)
			defer cancel()
			var dials []func() (*rc.Endpoint, error)
			for _, r := range rigs {
				for range each {
					r.pair(r.address)
				}
			}
			for _, r := range rigs {
				for range each {
					dials = append(dials, cmtest.Go(func() (*rc.Endpoint, error) { return r.Dial(ctx, r.address, nil, nil) }))
					r.next()
				}
			}

			lose(t, link)
			cancel()
			other := cmtest.Go(func() (struct{}, error) { return struct{}{}, rigs[1].Close() })
			require.NoError(t, rigs[0].Close())
			_, err := other()
			require.NoError(t, err)
			for _, wait := range dials {
				if _, err := wait(); err == nil {
					t.Error("a dial that nobody answered has succeeded")
				}
			}
			if stuck := book.Find("a cm_id is left to the kernel"); len(stuck) > 0 {
				t.Errorf("a destruction was stuck: %+v", stuck)
			}
		})
	}
}
