package lifetime

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ud"
)

// atDepth runs f on a new stack of which frames frames are in use, so that the
// stack has to grow at another point of f for each number.
func atDepth[T any](frames int, f func() (T, error)) (wait func() (T, error)) {
	return cmtest.Go(func() (T, error) { return descend(frames, f) })
}

//go:noinline
func descend[T any](frames int, f func() (T, error)) (T, error) {
	if frames == 0 {
		return f()
	}
	return descend(frames-1, f)
}

// Package uverbs does this for each of its commands. Here it is for the
// managers' own, and for the addresses that endpoints put in their requests.
func TestHandshakesAtManyStackDepthsUnderConstantGC(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		far, link := newEchoHost(t, m), device.Require(t)
		defer debug.SetGCPercent(debug.SetGCPercent(1))
		stop := make(chan struct{})
		collector := cmtest.Go(func() (int, error) { return 0, untilFailureOr(stop, cannotFail(runtime.GC)) })
		defer func() {
			close(stop)
			_, _ = collector()
		}()
		depths := cmtest.Scale(3, 64)
		for i := range depths {
			frames := i * 256 / depths
			a, err := atDepth(frames, func() (cmtest.Adapter, error) { return m.Open(link.Name, patient) })()
			require.NoError(t, err)
			func() {
				defer func() { require.NoError(t, second(atDepth(frames, func() (int, error) { return 0, a.Close() })())) }()
				u, err := atDepth(frames, func() (*ud.Endpoint, error) { return a.NewUD(&ud.Config{RecvDepth: 3}) })()
				require.NoError(t, err)
				side := cmtest.Side{Adapter: a, Datagrams: u}
				for transport, address := range far.addresses() {
					line, err := atDepth(frames, func() (cmtest.Line, error) { return side.Call(t.Context(), transport, address, nil) })()
					require.NoError(t, err)
					require.NoError(t, second(atDepth(frames, func() (int, error) { return 0, line.Ping() })()))
				}
				l, err := atDepth(frames, func() (cmtest.Listener, error) { return a.Listen(cmtest.AnyPort(link.Addr)) })()
				require.NoError(t, err)
				for _, transport := range handshakes {
					answered := atDepth(frames, func() (cmtest.Line, error) {
						req, err := l.Next(t.Context())
						if err != nil {
							return cmtest.Line{}, err
						}
						return side.Answer(t.Context(), req)
					})
					require.NoError(t, second(side.Call(t.Context(), transport, l.Addr().String(), nil)))
					require.NoError(t, second(answered()))
				}
			}()
		}
		t.Logf("%d depths", depths)
	})
}

func TestRegisteredSlicesThatWereDroppedStaySafe(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		const size = 4096
		ctx := cmtest.Context(t)
		writer, target := newHost(t, m).Pair(t, nil, &rc.Config{UserReceives: true})
		remote, dropped := func() (rc.Remote, []weak.Pointer[byte]) {
			shared, posted := make([]byte, size), make([]byte, size)
			grant, err := target.Share(shared, rc.RemoteWrite)
			require.NoError(t, err)
			region, err := target.Register(posted)
			require.NoError(t, err)
			require.NoError(t, target.PostRecv(region.Buffer()))
			return grant.Remote(), []weak.Pointer[byte]{weak.Make(&shared[0]), weak.Make(&posted[0])}
		}()
		runtime.GC()
		// Had the two been freed, some of these would have their places.
		bystanders := make([][]byte, 512)
		for i := range bystanders {
			bystanders[i] = make([]byte, size)
		}

		ones, err := writer.Register(bytes.Repeat([]byte{1}, size))
		require.NoError(t, err)
		require.NoError(t, writer.Write(ctx, ones.Buffer(), remote, 0))
		require.NoError(t, writer.SendFrom(ctx, ones.Buffer()))
		for _, b := range bystanders {
			require.False(t, slices.Contains(b, 1), "the peer wrote to memory that was never registered")
		}
		for _, pointer := range dropped {
			first := pointer.Value()
			require.NotNil(t, first, "a registered slice was collected, or did not get the data")
			require.Equal(t, byte(1), *first, "a registered slice was collected, or did not get the data")
		}
	})
}

// tracker watches for objects to be collected.
type tracker map[string]func() bool

func track[T any](all tracker, name string, object *T) {
	pointer := weak.Make(object)
	all[name] = func() bool { return pointer.Value() != nil }
}

// A table, goroutine or running timer that kept one would show here, and in no
// count of the kernel's.
func TestAnAdapterLetsGoOfWhatWasClosed(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		h, tracked := newHost(t, m), tracker{}
		scoped(t, func(t testing.TB) {
			dialer, accepted := h.Pair(t, nil, nil)
			shared := make([]byte, 4096)
			require.NoError(t, second(dialer.Share(shared, rc.RemoteRead)))
			u := cmtest.NewSide(t, h).Datagrams
			h.Introduce(t, u, u)
			client, server := h.StreamPair(t, nil)
			later := time.Now().Add(time.Hour)
			require.NoError(t, client.SetDeadline(later))
			require.NoError(t, u.PacketConn().SetDeadline(later))
			track(tracked, "the dialer", dialer)
			track(tracked, "the accepted endpoint", accepted)
			track(tracked, "the shared memory", &shared[0])
			track(tracked, "the UD endpoint", u)
			track(tracked, "the client's stream", client.(*rc.Conn))
			track(tracked, "the server's stream", server.(*rc.Conn))
			for _, closer := range []func() error{dialer.Close, accepted.Close, u.Close, client.Close, server.Close} {
				require.NoError(t, closer())
			}
		})
		for name, alive := range tracked {
			cmtest.Eventually(t, name+" is collected", func() bool {
				sweepStoppedTimers()
				runtime.GC()
				return !alive()
			})
		}
	})
}

// The runtime keeps a stopped timer, and what it refers to, until a quarter of
// its processor's timers are stopped ones.
func sweepStoppedTimers() {
	var all sync.WaitGroup
	for range 2 * runtime.GOMAXPROCS(0) {
		all.Go(func() {
			var timers [64]*time.Timer
			for i := range timers {
				timers[i] = time.AfterFunc(time.Hour, func() {})
			}
			for _, timer := range timers {
				timer.Stop()
			}
		})
	}
	all.Wait()
}

func init() {
	device.RegisterRole("descriptors", func(device.Link, []string) error {
		entries, err := os.ReadDir("/proc/self/fd")
		var kinds []string
		for _, entry := range entries {
			target, _ := os.Readlink("/proc/self/fd/" + entry.Name())
			kinds = append(kinds, strings.TrimRight(target, "[0123456789]"))
		}
		slices.Sort(kinds)
		fmt.Println(kinds)
		return err
	})
}

func TestChildrenInheritNoDescriptor(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		bare := device.Start(t, "descriptors").ReadLine()
		h := newHost(t, m)
		woken := keepBusy(t, t, h)
		assert.Equal(t, bare, device.Start(t, "descriptors").ReadLine(), "a child's descriptors")
		require.NoError(t, h.Close())
		woken()
	})
}
