package ucm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// The model's devices.
const ib0, ib1, roce = "mlx5_0", "mlx5_1", "mlx5_2"

func onModel(t *testing.T) (context.Context, map[string]model.Port) {
	device.OnlyModel(t, "it needs InfiniBand, or the model's controls")
	device.CheckLeaks(t)
	t.Cleanup(func() { assert.NoError(t, model.Reset()) })
	devices, err := model.Devices()
	require.NoError(t, err)
	ports := map[string]model.Port{}
	for _, d := range devices {
		ports[d.Name] = d.Ports[0]
	}
	return cmtest.Context(t), ports
}

func listen(t *testing.T, a *ucm.Adapter) *ucm.Listener {
	l, err := a.Listen(":0")
	require.NoError(t, err)
	return l
}

func hostPort(ip netip.Addr, l *ucm.Listener) string {
	return netip.AddrPortFrom(ip, uint16(l.Addr().(ucm.Addr).Port())).String()
}

// connect makes a connection, which its dialer has probed, and probes it from the other side.
func connect(t *testing.T, from *ucm.Adapter, address string, l *ucm.Listener, dialerCfg, listenerCfg *rc.Config) (dialer, accepted *rc.Endpoint) {
	t.Helper()
	ctx := cmtest.Context(t)
	wait := cmtest.Go(func() (*rc.Endpoint, error) {
		req, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		return req.Accept(ctx, nil, listenerCfg)
	})
	dialer, err := from.Dial(ctx, address, nil, dialerCfg)
	require.NoError(t, err)
	accepted, err = wait()
	require.NoError(t, err)
	require.NoError(t, accepted.Probe(ctx))
	return dialer, accepted
}

func TestInfiniBandPortsConnectByLID(t *testing.T) {
	ctx, ports := onModel(t)
	client, l := open(t, ib0), listen(t, open(t, ib1))
	addr := l.Addr().(ucm.Addr)
	assert.Equal(t, fmt.Sprintf("[%v]:%d/%d/%d", addr.GID(), addr.Port(), addr.QPN(), ports[ib1].LID), addr.String())
	for _, address := range []string{
		addr.String(), fmt.Sprintf("[::]:%d/%d/%d", addr.Port(), addr.QPN(), addr.LID()),
		fmt.Sprintf("%v:%d/%d/%d", ports[ib1].Addr, addr.Port(), addr.QPN(), addr.LID()),
		hostPort(ports[ib1].Addr, l), hostPort(netip.IPv6Loopback(), l),
	} {
		dialer, accepted := connect(t, client, address, l, nil, nil)
		assert.Equal(t, ports[ib0].LID, accepted.RemoteAddr().(ucm.Addr).LID(), address)
		assert.Equal(t, [2]uverbs.GID{}, [2]uverbs.GID{dialer.Info().Path.GID, accepted.Info().Path.GID}, "the path needs no GRH")
		require.NoError(t, dialer.Close())
		assert.Same(t, io.EOF, errOf(accepted.Recv(ctx, nil)))
	}
	noLID := fmt.Sprintf("%v/%d", addr.AddrPort(), addr.QPN())
	cmtest.WantError(t, errOf(client.Dial(ctx, noLID, nil, nil)), os.ErrInvalid, "needs its LID")

	found, err := ucm.OpenFor(ctx, addr.String(), nil)
	require.NoError(t, err)
	defer found.Close()
	connect(t, found, addr.String(), l, nil, nil)
}

func TestListenerUsesAGRHIfTheRequestAsksForOne(t *testing.T) {
	ctx, ports := onModel(t)
	l := listen(t, open(t, ib1))
	peer, err := open(t, ib0).NewUD(nil) // in the place of a virtual function's handshake QP
	require.NoError(t, err)
	to, own := l.Addr().(ucm.Addr), peer.LocalAddr()
	send := func(d dcm.Datagram) {
		require.NoError(t, peer.SendTo(ctx, d.Encode(), ud.NewAddr(to.GID(), to.QPN(), dcm.UDQKey).WithLID(to.LID())))
	}
	send(dcm.Datagram{
		Op: dcm.OpRequest, MTU: 1024, NeedsGRH: true, To: dcm.End{HandshakeQPN: to.QPN(), Port: uint32(to.Port())},
		From: dcm.End{HandshakeQPN: own.QPN(), Port: 1, ID: 1, QPN: 0xf0000, GID: own.GID(), LID: ports[ib0].LID, Type: dcm.RC},
	})
	req, err := l.Next(ctx)
	require.NoError(t, err)
	accepted := cmtest.Go(func() (*rc.Endpoint, error) { return req.Accept(ctx, nil, nil) })
	b := make([]byte, dcm.MaxDatagram)
	n, _, err := peer.RecvFrom(ctx, b)
	require.NoError(t, err)
	reply, err := dcm.DecodeDatagram(b[:n])
	require.NoError(t, err)
	send(dcm.Datagram{Op: dcm.OpReady, From: reply.To, To: reply.From})
	ep, err := accepted()
	require.NoError(t, err)
	assert.Equal(t, own.GID(), ep.Info().Path.GID)
	send(dcm.Datagram{Op: dcm.OpDisconnect, From: reply.To, To: reply.From})
}

func TestLiteralAddressNeedsNoIPNetwork(t *testing.T) {
	ctx, ports := onModel(t)
	// The model has a network namespace of its own.
	for _, name := range []string{"lo", ports[ib0].Netdev, ports[ib1].Netdev} {
		link, err := netlink.LinkByName(name)
		require.NoError(t, err)
		addrs, err := netlink.AddrList(link, netlink.FAMILY_ALL)
		require.NoError(t, err)
		for _, addr := range addrs {
			require.NoError(t, netlink.AddrDel(link, &addr))
			defer func() { assert.NoError(t, netlink.AddrAdd(link, &addr)) }()
		}
	}
	l := listen(t, open(t, ib1))
	client, err := ucm.OpenFor(ctx, l.Addr().String(), nil)
	require.NoError(t, err)
	defer client.Close()
	connect(t, client, l.Addr().String(), l, nil, nil)
}

func TestLookUpNamesBothLinkLayers(t *testing.T) {
	ctx, ports := onModel(t)
	_, err := open(t, roce).Dial(ctx, hostPort(ports[ib0].Addr, listen(t, open(t, ib0))), nil, nil)
	assert.ErrorAs(t, err, new(*ucm.RejectError))
	assert.ErrorContains(t, err, "mlx5_0 is InfiniBand, and the dialer's port is Ethernet")
}

func TestListenerIsFoundAgainAfterItsLIDChanges(t *testing.T) {
	_, ports := onModel(t)
	defer func() { assert.NoError(t, model.SetLID(ib1, 1, ports[ib1].LID)) }()
	require.NoError(t, model.SetLID(ib1, 1, 0)) // the subnet manager has not come yet
	client, l := open(t, ib0), listen(t, open(t, ib1))
	for _, lid := range []uint16{700, 701} {
		require.NoError(t, model.SetLID(ib1, 1, lid))
		cmtest.Eventually(t, "the address has the LID", func() bool { return l.Addr().(ucm.Addr).LID() == lid })
		dialer, _ := connect(t, client, hostPort(ports[ib1].Addr, l), l, nil, nil)
		require.NoError(t, dialer.Close())
	}
}

func TestAHIsRenewedAfterAMACChange(t *testing.T) {
	_, ports := onModel(t)
	client, l := open(t, roce), listen(t, open(t, roce))
	dialer, _ := connect(t, client, l.Addr().String(), l, nil, nil)
	require.NoError(t, dialer.Close())
	old, err := net.ParseMAC(ports[roce].MAC)
	require.NoError(t, err)
	defer func() { assert.NoError(t, model.SetMAC(roce, 1, old)) }()
	require.NoError(t, model.SetMAC(roce, 1, net.HardwareAddr{2, 0, 0, 0, 0, 9}))
	connect(t, client, l.Addr().String(), l, nil, nil)
}

func TestAHCacheIsBounded(t *testing.T) {
	const limit, hosts, width = 1024, 1200, 50
	ctx, _ := onModel(t)
	a := open(t, ib0)
	u, err := a.NewUD(nil)
	require.NoError(t, err)
	for first := 1000; first < 1000+hosts; first += width {
		dialing, cancel := context.WithCancel(ctx)
		var all sync.WaitGroup
		for lid := first; lid < first+width; lid++ {
			all.Go(func() {
				assert.ErrorIs(t, errOf(a.DialUD(dialing, u, fmt.Sprint("[::]:7000/34/", lid), nil)), context.Canceled)
			})
		}
		cmtest.Eventually(t, "the requests are out", func() bool { return a.Stats().Handshakes.Records[cr.StateRepPending] == width })
		cancel()
		all.Wait()
	}
	cmtest.Eventually(t, "the cache is full, and no more", func() bool { return a.Stats().Objects.AHs == limit })
	require.NoError(t, u.Close())
	var charged int
	cmtest.Steadily(t, a.Device(), func() { _, charged = cmtest.Charged(t, ib0) })
	assert.LessOrEqual(t, charged, limit+4, "with the PD, MR, CQ and QP")
	l := listen(t, open(t, ib1))
	connect(t, a, l.Addr().String(), l, nil, nil)
}

// The kernel sleeps in each of these calls for a second if the host does not answer ARP.
func TestAHsThatAreNeverMadeDelayNoCallerAndNoKnownHost(t *testing.T) {
	ctx, _ := onModel(t)
	a, l := open(t, ib0), listen(t, open(t, ib1))
	connect(t, a, l.Addr().String(), l, nil, nil)
	u, err := a.NewUD(nil)
	require.NoError(t, err)
	threads := pprof.Lookup("threadcreate")
	before := threads.Count()
	require.NoError(t, model.Hold("CREATE_AH"))
	defer func() { assert.NoError(t, model.Release("CREATE_AH")) }()

	brief, cancel := context.WithTimeout(ctx, 1500*time.Millisecond) // by then the known host's AH is due for renewal
	defer cancel()
	var all sync.WaitGroup
	for lid := 1000; lid < 1500; lid++ {
		all.Go(func() {
			assert.ErrorIs(t, errOf(a.DialUD(brief, u, fmt.Sprint("[::]:7000/34/", lid), nil)), context.DeadlineExceeded)
		})
	}
	all.Wait()
	assert.LessOrEqual(t, threads.Count()-before, verbs.MaxWorkers+runtime.GOMAXPROCS(0))

	repeated := a.Stats().HandshakeMessagesRepeated
	dialed := cmtest.Go(func() (*rc.Endpoint, error) { return a.Dial(ctx, l.Addr().String(), nil, nil) })
	cmtest.Eventually(t, "the request is repeated", func() bool { return a.Stats().HandshakeMessagesRepeated > repeated })
	req, err := l.Next(ctx)
	require.NoError(t, err)
	require.NoError(t, errOf(req.Accept(ctx, nil, nil)))
	assert.NoError(t, errOf(dialed()))
}

func commands(t *testing.T) (events []model.Event) {
	trace, err := model.TakeTrace()
	require.NoError(t, err)
	return slices.DeleteFunc(trace, func(e model.Event) bool { return e.Route == "" })
}

// uDAPL frees its MRs while receives are posted, and once freed its PD before its AHs.
func TestCloseFreesTheQPAndThenTheAHsAndThenThePD(t *testing.T) {
	onModel(t)
	client, l := open(t, roce), listen(t, open(t, roce))
	dialer, accepted := connect(t, client, l.Addr().String(), l, nil, nil)
	require.NoError(t, errors.Join(dialer.Close(), accepted.Close()))
	require.NoError(t, model.SetTrace(true))
	require.NoError(t, client.Close())
	var order []string
	for _, e := range commands(t) {
		if slices.Contains([]string{"DESTROY_QP", "DESTROY_AH", "DEREG_MR", "DEALLOC_PD"}, e.Name) {
			assert.Zero(t, e.Errno, e.Name)
			order = append(order, e.Name)
		}
	}
	assert.Equal(t, []string{"DESTROY_QP", "DESTROY_AH", "DEREG_MR", "DEALLOC_PD"}, order)
}

// A uDAPL dialer issues as many reads as it has offered to serve, whatever the reply says.
func TestListenerServesAsManyReadsAsTheRequestOffers(t *testing.T) {
	onModel(t)
	a := open(t, ib0)
	l := listen(t, a)
	require.NoError(t, model.SetTrace(true))
	connect(t, a, l.Addr().String(), l, &rc.Config{ReadDepth: 8}, &rc.Config{ReadDepth: 2})
	var served, issued []uint64
	for _, e := range commands(t) {
		if n := e.Attrs["ResponderReads"]; n != 0 && e.Attrs["Mask"]&uint64(uverbs.AttrReadsIn) != 0 {
			served = append(served, n)
		}
		if n := e.Attrs["InitiatorReads"]; n != 0 && e.Attrs["Mask"]&uint64(uverbs.AttrReadsOut) != 0 {
			issued = append(issued, n)
		}
	}
	assert.Equal(t, []uint64{8, 8}, served)
	assert.Equal(t, []uint64{2, 2}, issued)
}

func TestRemovedDeviceFailsDialsAndListeners(t *testing.T) {
	device.OnlyModel(t, "it removes a device")
	device.CheckLeaks(t, device.AllowOpenAtClose())
	ctx, l := cmtest.Context(t), listen(t, open(t, ib0))
	a, err := ucm.Open(ib1, &ucm.Config{HandshakeTimeout: time.Hour})
	require.NoError(t, err)
	dialed := cmtest.Go(func() (*rc.Endpoint, error) { return a.Dial(ctx, l.Addr().String(), nil, nil) })
	own := listen(t, a)
	require.NoError(t, errOf(l.Next(ctx)))
	require.NoError(t, model.Fatal(ib1))
	defer func() { assert.NoError(t, model.Restore(ib1)) }()
	assert.ErrorContains(t, errOf(dialed()), "the handshake QP has failed")
	cmtest.WantError(t, errOf(own.Next(ctx)), net.ErrClosed, "the handshake QP has failed")
	assert.ErrorContains(t, errOf(a.Listen(":0")), "the handshake QP has failed")
	assert.NoError(t, a.Close())
}
