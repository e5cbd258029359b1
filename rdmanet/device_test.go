package rdmanet

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/uverbs"
)

func init() {
	// "dial as nobody ADDRESS MEMLOCK" dials until it gets TCP, and prints what it saw.
	device.RegisterRole("dial as nobody", func(_ device.Link, args []string) error {
		var limit syscall.Rlimit
		_, err := fmt.Sscan(args[1], &limit.Cur)
		limit.Max = limit.Cur
		const memlock = 8
		if err := errors.Join(err, syscall.Setrlimit(memlock, &limit), syscall.Setuid(65534)); err != nil {
			return err
		}
		for rdma := true; rdma; {
			c, err := patient.Dial("tcp", args[0])
			if err != nil {
				return err
			}
			defer c.Close()
			if _, err := roundTrip(c); err != nil {
				return err
			}
			rdma = IsRDMA(c)
		}
		s, err := ReadStats(), errOf(strict.Dial("tcp", args[0]))
		fmt.Printf("RDMA %t, no device %d, no resources %d, unavailable %t\n%q\n",
			s.RDMA.Dialed > 0, s.Fallbacks.NoDevice, s.Fallbacks.NoResources, errors.Is(err, uverbs.ErrUnavailable), err)
		return nil
	})
}

func TestOrdinaryUserFallsBack(t *testing.T) {
	device.OnlyRXE(t, "it changes its user")
	address := echo(t, listenWith(t, Listen, begin(t)))
	run := func(memlock, want, cause string) {
		p := device.Start(t, "dial as nobody", address, memlock)
		assert.Equal(t, want, p.ReadLine())
		assert.Contains(t, p.ReadLine(), cause)
		assert.Zero(t, p.Wait(), p.Stderr())
	}
	run("0", "RDMA false, no device 0, no resources 1, unavailable false", "RLIMIT_MEMLOCK")
	run("600000", "RDMA true, no device 0, no resources 1, unavailable false", "RLIMIT_MEMLOCK")

	devices, err := uverbs.Devices()
	require.NoError(t, err)
	node, err := os.Stat(devices[0].Node)
	require.NoError(t, err)
	require.NoError(t, os.Chmod(devices[0].Node, 0o600))
	defer func() { assert.NoError(t, os.Chmod(devices[0].Node, node.Mode())) }()
	run("600000", "RDMA false, no device 1, no resources 0, unavailable true", "permission denied")
}

func TestEveryDeviceServesAndIsOpenOnlyWhileInUse(t *testing.T) {
	device.OnlyModel(t, "it has several devices")
	begin(t)
	l := listenWith(t, Listen, ":0")
	echo(t, l)
	assert.Empty(t, openDevices())
	devices, err := model.Devices()
	require.NoError(t, err)
	devices = devices[:2] // no IP address leads to the model's InfiniBand port
	var want []string
	var conns []net.Conn
	for _, d := range devices {
		c := wantEcho(t, patient, at(d.Ports[0].Addr, l), true)
		assert.Equal(t, d.Ports[0].Addr, addrPort(c.LocalAddr()).Addr())
		want, conns = append(want, d.Name), append(conns, c)
		assert.ElementsMatch(t, want, openDevices())
	}
	for _, c := range conns {
		require.NoError(t, c.Close())
	}
	awaitReleased(t)
	for _, d := range devices {
		contexts, _ := cmtest.Charged(t, d.Name)
		assert.Zero(t, contexts, "contexts of %s", d.Name)
	}
	wantEcho(t, patient, at(devices[0].Ports[0].Addr, l), true)
}

func TestDialerReleasesTheDeviceWithItsLastConnection(t *testing.T) {
	address := device.Start(t, "serve", begin(t)).ReadLine()
	first, last := wantEcho(t, patient, address, true), wantEcho(t, patient, address, true)
	require.NoError(t, errors.Join(first.Close(), first.Close()))
	require.NoError(t, errOf(roundTrip(last)))
	require.NoError(t, last.Close())
	contexts, _ := cmtest.Charged(t, device.Require(t).Name)
	assert.Zero(t, contexts)
}

func TestLateAcceptLosesNothing(t *testing.T) {
	device.Logic(t)
	l := listenWith(t, Listen, begin(t))
	const clients = 3
	for range clients {
		c := dialWith(t, strict.Dial, l.Addr().String())
		require.NoError(t, errors.Join(errOf(io.WriteString(c, "goodbye")), c.Close()))
	}
	own := l.(*listener)
	var o *offer
	own.mu.Lock()
	for _, o = range own.offers {
	}
	own.mu.Unlock()
	cmtest.Eventually(t, "the port has no connection", func() bool { return !o.port.isBusy() })
	own.mu.Lock()
	o.used = time.Time{}
	own.mu.Unlock()
	o.expire()
	for range clients {
		got, err := io.ReadAll(accept(t, l))
		require.NoError(t, err)
		assert.Equal(t, "goodbye", string(got))
	}
}

// awaitDevice dials until it gets a connection on the named device, or if want is
// false, on another or none. Every connection must work.
func awaitDevice(t *testing.T, address, name string, want bool) {
	t.Helper()
	cmtest.Eventually(t, fmt.Sprintf("whether a dial takes %s is %t", name, want), func() bool {
		time.Sleep(50 * time.Millisecond)
		c, err := patient.Dial("tcp", address)
		require.NoError(t, err)
		defer c.Close()
		require.NoError(t, errOf(roundTrip(c)))
		return want == slices.ContainsFunc(Connections(), func(listed manager.Connection) bool {
			return listed.Local == c.LocalAddr().String() && listed.Device == name
		})
	})
}

// remove takes devices of the model away until restore is called or the test ends.
func remove(t *testing.T, names ...string) (restore func()) {
	restore = sync.OnceFunc(func() {
		for _, name := range names {
			assert.NoError(t, model.Restore(name))
		}
	})
	t.Cleanup(restore)
	for _, name := range names {
		require.NoError(t, model.Remove(name))
	}
	return restore
}

func TestInfiniBandServesWhatAnotherNetworkLookedUp(t *testing.T) {
	device.OnlyModel(t, "it needs InfiniBand")
	begin(t)
	remove(t, "mlx5_0", "mlx5_1")
	address := echo(t, listenWith(t, Listen, "127.0.0.1:0"))
	assert.Equal(t, address, wantEcho(t, patient, address, true).RemoteAddr().String())
	assert.NotZero(t, Connections()[0].RemoteLID)
}

func TestRemovedDevicesAreUsedAgainWhenTheyReturn(t *testing.T) {
	device.OnlyModel(t, "soft-RoCE's removal waits while it is open")
	l := listenWith(t, Listen, begin(t))
	old, _ := pairing{Listen, patient.Dial, true}.connect(t, l)
	address := echo(t, l)
	restore := remove(t, "mlx5_0", "mlx5_1", "mlx5_2")
	assert.ErrorContains(t, errOf(old.Read(make([]byte, 1))), "device")
	wantEcho(t, patient, address, false)
	forget()
	assert.ErrorIs(t, errOf(strict.Dial("tcp", address)), uverbs.ErrUnavailable)
	wantEcho(t, patient, echo(t, listenWith(t, Listen, "127.0.0.1:0")), false)
	restore()
	awaitDevice(t, address, "mlx5_0", true) // while the old connection still holds the failed device
}

func TestListenerReleasesAPortThatIsDownAndUsesItAgain(t *testing.T) {
	link := device.OnlyModel(t, "it takes ports down")
	begin(t)
	remove(t, "mlx5_1", "mlx5_2")
	address := echo(t, listenWith(t, Listen, "127.0.0.1:0"))
	require.NoError(t, model.SetPort(link.Name, 1, false))
	defer func() { assert.NoError(t, model.SetPort(link.Name, 1, true)) }()
	wantEcho(t, patient, address, false)
	cmtest.Eventually(t, "the port is released while dialers ask", func() bool {
		assert.ErrorContains(t, errOf(strict.Dial("tcp", address)), "the listener refuses")
		time.Sleep(200 * time.Millisecond)
		return len(openDevices()) == 0
	})
	require.NoError(t, model.SetPort(link.Name, 1, true))
	awaitDevice(t, address, link.Name, true)
}

func TestSoftDeviceCanBeDeletedAndAddedUnderAListener(t *testing.T) {
	device.OnlyRXE(t, "it deletes a link")
	device.OnlyFull(t, "it waits for the listener's offer and the survey to expire")
	begin(t)
	link := rxe.NewLink(t, nil)
	l := listenWith(t, Listen, ":0")
	echo(t, l)
	c := wantEcho(t, patient, at(link.Addr, l), true)
	assert.Equal(t, []string{link.Name}, openDevices())
	deleted := cmtest.Go(func() (struct{}, error) { return struct{}{}, link.DeleteDevice() })
	awaitDevice(t, at(link.Addr, l), link.Name, false)
	_ = c.Close() // the removal waits for it, and may have broken it
	require.NoError(t, errors.Join(errOf(deleted()), link.Up()))
	awaitDevice(t, at(link.Addr, l), link.Name, true)
}

func TestOnlyADialerThatHasLookedUpGetsIn(t *testing.T) {
	device.Logic(t)
	begin(t)
	ctx, link := cmtest.Context(t), device.Require(t)
	a, err := ucm.Open(link.Name, nil)
	require.NoError(t, err)
	defer a.Close()
	l := listenWith(t, Listen, ":0")
	answer, err := find(ctx, []netip.AddrPort{withPortOf(link.Addr, l.Addr())})
	require.NoError(t, err)
	altered := []byte(answer.Ticket)
	altered[len(altered)-1]++
	for _, ticket := range [][]byte{nil, altered, altered[:20]} {
		rejection, ok := errors.AsType[*ucm.RejectError](errOf(a.Dial(ctx, answer.literal(), ticket, nil)))
		require.True(t, ok)
		assert.Contains(t, string(rejection.PrivateData), "ticket")
	}

	// Package ucm's streams work with this package's, in either role.
	c, err := a.DialStream(ctx, at(link.Addr, l), nil)
	require.NoError(t, err)
	assert.Equal(t, addrPort(owned(t, c).LocalAddr()), addrPort(accept(t, l).RemoteAddr()))

	plain, err := a.ListenStream(cmtest.AnyPort(link.Addr), nil)
	require.NoError(t, err)
	echo(t, plain)
	wantEcho(t, strict, at(link.Addr, plain), true)
}

func TestLongestTicketFitsAnAnswer(t *testing.T) {
	device.Pure(t)
	key, other := newTicketKey(), newTicketKey()
	local, remote := netip.MustParseAddr("fe80::1%enp130s0f0np0v1"), netip.MustParseAddr("fe80::2%enp130s0f0np0v1")
	ticket := []byte(key.issue(local, remote))
	assert.LessOrEqual(t, len(ticket), min(lookup.MaxTicket, ucm.MaxPrivateData))
	gotLocal, gotRemote, ok := key.read(ticket)
	assert.Equal(t, []any{local, remote, true}, []any{gotLocal, gotRemote, ok})
	_, _, ok = other.read(ticket)
	assert.False(t, ok)
}

func TestServerRestartsUnderLoad(t *testing.T) {
	for name, stop := range map[string]func(*device.Process){
		"exit": func(p *device.Process) { _ = p.CloseStdin(); p.Wait() },
		"kill": (*device.Process).Kill,
	} {
		t.Run(name, func(t *testing.T) {
			if name == "exit" {
				device.Logic(t)
			}
			device.OneKernel(t, "it waits for timeouts")
			server := device.Start(t, "serve", begin(t))
			address := server.ReadLine()
			var generation atomic.Int32
			served := make([]atomic.Int32, cmtest.Rounds(2, 4, 16)) // the last generation that answered by RDMA
			var stopped atomic.Bool
			var clients sync.WaitGroup
			defer clients.Wait()
			defer stopped.Store(true)
			for i := range served {
				clients.Go(func() {
					for !stopped.Load() {
						began := generation.Load()
						if request(t, address) {
							served[i].Store(began)
						}
					}
				})
			}
			for g := int32(1); g <= 2; g++ {
				if g > 1 {
					stop(server)
					device.Start(t, "serve", address).ReadLine()
				}
				generation.Store(g)
				for i := range served {
					cmtest.Eventually(t, "each client is served by RDMA", func() bool { return served[i].Load() == g })
				}
			}
		})
	}
}

// request reports whether it had its answer by RDMA. It may fail, but not get a wrong one.
func request(t *testing.T, address string) bool {
	c, err := (&Dialer{FallbackAfter: 2 * time.Second}).Dial("tcp", address)
	if err != nil {
		time.Sleep(10 * time.Millisecond)
		return false
	}
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(time.Second))
	got, err := roundTrip(c)
	return err == nil && assert.Equal(t, "ping", got) && IsRDMA(c)
}
