package cm_test

import (
	"context"
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// inPartition returns the managers that take a P_Key and a service level from their Config.
func inPartition(key uint16, level uint8) map[string]cmtest.Manager {
	return map[string]cmtest.Manager{
		"scm": {Open: func(name string, _ cmtest.Options) (manager.Adapter, error) {
			return managerOf(scm.Open(name, &scm.Config{PKey: key, ServiceLevel: level}))
		}},
		"ucm": {Open: func(name string, _ cmtest.Options) (manager.Adapter, error) {
			return managerOf(ucm.Open(name, &ucm.Config{PKey: key, ServiceLevel: level}))
		}},
	}
}

func managerOf[A interface{ Manager() manager.Adapter }](a A, err error) (manager.Adapter, error) {
	if err != nil {
		return nil, err
	}
	return a.Manager(), nil
}

// infiniBand returns one of the model's two InfiniBand devices, which have the partition 2 at index 3.
func infiniBand(t *testing.T, i int) device.Link {
	device.OnlyModel(t, "it needs InfiniBand")
	devices, err := model.Devices()
	require.NoError(t, err)
	return device.Link{Name: devices[1+i].Name, Addr: devices[1+i].Ports[0].Addr}
}

func hostOn(t *testing.T, m cmtest.Manager, link device.Link) *cmtest.Host {
	return m.NewHostOn(t, link, link.Addr, cmtest.Options{})
}

// dialing returns a host that dials from one adapter, and accepts on another's listener.
func dialing(from, to *cmtest.Host) *cmtest.Host {
	return &cmtest.Host{Adapter: from.Adapter, Listener: to.Listener, Address: to.Listener.Addr().String()}
}

// afterEvent returns when h has heard of the change.
func afterEvent(t *testing.T, h *cmtest.Host, change func() error) {
	events := verbs.DeviceOf(h.Device()).PortEvents()
	require.NoError(t, change())
	cmtest.Eventually(t, "the event is in", func() bool { return verbs.DeviceOf(h.Device()).PortEvents() > events })
}

func newUD(t *testing.T, h *cmtest.Host) *ud.Endpoint {
	u, err := h.NewUD(nil)
	require.NoError(t, err)
	return u
}

// wantDatagrams sends until one arrives, since a QP that restarts loses them.
func wantDatagrams(t *testing.T, from, to *ud.Endpoint) {
	ctx := cmtest.Context(t)
	arrived, stop := context.WithCancel(ctx)
	wait := cmtest.Go(func() (ud.Message, error) {
		defer stop()
		return to.RecvMessage(ctx, nil)
	})
	cmtest.Eventually(t, "a datagram arrives", func() bool {
		require.NoError(t, from.SendTo(ctx, nil, to.LocalAddr()))
		return arrived.Err() != nil
	})
	require.NoError(t, errOf(wait()))
}

func awaitPKeyDrop(t *testing.T) {
	cmtest.Eventually(t, "the fabric drops a message for its P_Key", func() bool {
		drops, err := model.TakeDrops()
		require.NoError(t, err)
		return drops["P_Key"] > 0
	})
}

func TestTrafficKeepsToItsPartitionAndServiceLevel(t *testing.T) {
	for name, m := range inPartition(2, 5) {
		t.Run(name, func(t *testing.T) {
			near, far := infiniBand(t, 0), infiniBand(t, 1)
			device.CheckLeaks(t)
			client, server, outsider := hostOn(t, m, near), hostOn(t, m, far), hostOn(t, inPartition(0, 0)[name], near)
			dialer, accepted := dialing(client, server).Pair(t, nil, nil)
			assert.EqualValues(t, 5, dialer.Info().Path.ServiceLevel)
			assert.EqualValues(t, 5, accepted.Info().Path.ServiceLevel)
			a, b := newUD(t, client), newUD(t, server)
			dialing(client, server).Introduce(t, a, b)
			wantDatagrams(t, a, b)

			require.NoError(t, errOf(model.TakeDrops()))
			require.NoError(t, newUD(t, outsider).SendTo(t.Context(), nil, b.LocalAddr()))
			awaitPKeyDrop(t)
			ctx, cancel := context.WithCancel(cmtest.Context(t))
			dialed := cmtest.Go(func() (*rc.Endpoint, error) { return outsider.Dial(ctx, server.Address, nil, nil) })
			answered := cmtest.Go(func() (*rc.Endpoint, error) {
				req, err := server.Listener.Next(ctx)
				if err != nil {
					return nil, err
				}
				return req.Accept(ctx, nil, nil)
			})
			awaitPKeyDrop(t)
			cancel()
			assert.Error(t, errOf(dialed()))
			assert.Error(t, errOf(answered()))
		})
	}
}

func TestAPartitionIsFollowedThroughThePKeyTable(t *testing.T) {
	for name, m := range inPartition(0x8002, 0) {
		t.Run(name, func(t *testing.T) {
			near, far := infiniBand(t, 0), infiniBand(t, 1)
			device.CheckLeaks(t)
			client, server := hostOn(t, m, near), hostOn(t, m, far)
			a, b := newUD(t, client), newUD(t, server)
			set := func(index int, key uint16) {
				afterEvent(t, server, func() error { return model.SetPKey(far.Name, 1, index, key) })
			}
			defer set(3, 0x8002)
			set(5, 0x8002)
			set(3, 0x8003)
			wantDatagrams(t, a, b)
			dialing(client, server).Pair(t, nil, nil)

			set(5, 0)
			var err error
			for err == nil {
				_, err = b.RecvMessage(cmtest.Context(t), nil)
			}
			cmtest.WantError(t, err, syscall.ENETUNREACH, "not in the partition 0x8002")
			cmtest.WantError(t, errOf(server.NewUD(nil)), syscall.ENETUNREACH, "not in the partition 0x8002")
			cmtest.WantError(t, errOf(m.Open(far.Name, cmtest.Options{})), syscall.ENETUNREACH, "0xffff 0x8001 0x0001 0x8003")
		})
	}
}

func TestAnAdapterWaitsForItsPortAndFollowsItsLID(t *testing.T) {
	for name, m := range inPartition(0x8007, 0) {
		t.Run(name, func(t *testing.T) {
			link := infiniBand(t, 0)
			device.CheckLeaks(t)
			require.NoError(t, errors.Join(model.SetLID(link.Name, 1, 0), model.SetPKey(link.Name, 1, 7, 0))) // no subnet manager yet
			h := hostOn(t, m, link)
			require.ErrorIs(t, errOf(h.Dial(t.Context(), h.Address, nil, nil)), uverbs.ErrPortDown)
			require.ErrorIs(t, errOf(h.NewUD(nil)), uverbs.ErrPortDown)
			afterEvent(t, h, func() error { return model.SetPKey(link.Name, 1, 7, 0x8007) })
			var u *ud.Endpoint
			for _, lid := range []uint16{40, 41} {
				afterEvent(t, h, func() error { return model.SetLID(link.Name, 1, lid) })
				dialer, accepted := dialing(h, h).Pair(t, nil, nil)
				assert.Equal(t, lid, dialer.Info().Path.LID)
				assert.Equal(t, lid, accepted.Info().Path.LID)
				require.NoError(t, errors.Join(dialer.Close(), accepted.Close()))
				if u == nil {
					u = newUD(t, h)
				}
				cmtest.Eventually(t, "the UD endpoint has the LID", func() bool { return u.LocalAddr().LID() == lid })
				wantDatagrams(t, newUD(t, h), u)
			}
		})
	}
}

func TestAServiceLevelOrPKeyThatCannotBeIsRefused(t *testing.T) {
	link := device.Require(t)
	device.CheckLeaks(t)
	for _, name := range []string{"scm", "ucm"} {
		open := func(key uint16, level uint8) error {
			return errOf(inPartition(key, level)[name].Open(link.Name, cmtest.Options{}))
		}
		cmtest.WantError(t, open(0, 16), os.ErrInvalid, "ServiceLevel")
		cmtest.WantError(t, open(0x8000, 0), os.ErrInvalid, "PKey")
		cmtest.WantError(t, open(0x8001, 0), syscall.ENETUNREACH, "its P_Keys are [0xffff]")
		hostOn(t, inPartition(0xffff, 15)[name], link).Pair(t, nil, nil)
	}
}
