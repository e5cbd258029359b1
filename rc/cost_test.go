package rc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestIdleStreamsCostNoGoroutineThreadOrCPU(t *testing.T) {
	device.Logic(t)
	const pairs = 20
	eachHost(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		threads := pprof.Lookup("threadcreate")
		goroutinesBefore, threadsBefore := runtime.NumGoroutine(), threads.Count()
		var conns []*rc.Conn
		for range pairs {
			a, b := streamPair(t, h, tinyStream)
			conns = append(conns, a, b)
		}
		cmtest.Eventually(t, "the handshakes' goroutines have gone", func() bool { return runtime.NumGoroutine() <= goroutinesBefore })

		read := start(func() error {
			return together(len(conns), func(i int) error { return errOf(conns[i].Read(make([]byte, 1))) })
		})
		cmtest.Eventually(t, "the blocked readers use under 5% of a CPU", func() bool {
			before := cmtest.CPUTime(t)
			time.Sleep(200 * time.Millisecond)
			return cmtest.CPUTime(t)-before < 10*time.Millisecond
		})
		assert.Less(t, threads.Count()-threadsBefore, pairs/2, "threads for %d blocked readers", len(conns))
		for _, c := range conns {
			require.NoError(t, errOf(c.Write([]byte{1})))
		}
		require.NoError(t, read())
	})
}

func init() { device.RegisterRole("fill memlock", fillMemlock) }

// fillMemlock dials as an ordinary user until it may pin no more, uses every
// stream, and prints their number and the error that stopped it.
func fillMemlock(link device.Link, args []string) error {
	const limit, nobody = 8 << 20, 65534
	if err := errors.Join(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}), syscall.Setuid(nobody)); err != nil {
		return err
	}
	a, err := cmtest.SCM.Open(link.Name, cmtest.Options{})
	if err != nil {
		return err
	}
	cfg := map[string]*rc.StreamConfig{"small": smallStream}[args[1]]
	var conns []net.Conn
	var stopped error
	for stopped == nil && len(conns) < 400 {
		var conn net.Conn
		if conn, stopped = a.DialStream(context.Background(), args[0], cfg); stopped == nil {
			conns = append(conns, conn)
		}
	}
	for i, conn := range conns {
		var got [1]byte
		if err := errors.Join(errOf(conn.Write([]byte{byte(i)})), errOf(conn.Read(got[:]))); err != nil || got[0] != byte(i) {
			return fmt.Errorf("stream %d echoed %d: %v", i, got[0], err)
		}
	}
	fmt.Println(len(conns), stopped)
	return a.Close()
}

func TestStreamsFitTheUsualMemlockLimit(t *testing.T) {
	device.OneKernel(t, "it is slow")
	device.OnlyRXE(t, "the kernel enforces the limit, and a NIC's rings count against it too")
	rxe.RequireGuest(t)
	for setting, want := range map[string]int{"default": 49, "small": 292} {
		t.Run(setting, func(t *testing.T) {
			if setting == "small" {
				device.OnlyFull(t, "it makes 292 streams")
			}
			_, h := oneHost(t)
			l := listenStream(t, h, tinyStream)
			go func() {
				for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
					go func() { _, _ = io.CopyN(conn, conn, 1) }()
				}
			}()
			client := device.Start(t, "fill memlock", l.Addr().String(), setting)
			count, stopped, _ := strings.Cut(client.ReadLine(), " ")
			assert.Equal(t, strconv.Itoa(want), count)
			assert.Contains(t, stopped, "RLIMIT_MEMLOCK")
			assert.Zero(t, client.Wait())
		})
	}
}
