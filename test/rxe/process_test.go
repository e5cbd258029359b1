package rxe_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func echoRole(link rxe.Link, args []string) error {
	fmt.Println(link.Addr, args)
	_, err := io.Copy(os.Stdout, os.Stdin)
	return err
}

func failRole(rxe.Link, []string) error { return errors.New("on purpose") }

type starter func(role string, args ...string) *rxe.Process

func onBothHosts(t *testing.T, test func(*testing.T, rxe.Link, starter)) {
	t.Run("local", func(t *testing.T) {
		test(t, rxe.Require(t), func(role string, args ...string) *rxe.Process { return rxe.Start(t, role, args...) })
	})
	t.Run("remote", func(t *testing.T) {
		peer := rxe.RequirePeer(t)
		test(t, peer.Remote, peer.Start)
	})
}

func TestRoleGetsItsLinkArgumentsAndStreams(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	onBothHosts(t, func(t *testing.T, link rxe.Link, start starter) {
		echo := start("echo", "a b", "-c")
		got, want := echo.ReadLine(), link.Addr.String()+" [a b -c]"
		assert.Equal(t, want, got)
		// More than the pipes hold, with nobody reading yet.
		sent := make([]byte, 300<<10)
		_, _ = rand.Read(sent)
		_, err := echo.Write(sent)
		require.NoError(t, err)
		require.NoError(t, echo.CloseStdin())
		assert.Zero(t, echo.Wait())
		back, err := io.ReadAll(echo)
		assert.NoError(t, err)
		assert.True(t, bytes.Equal(back, sent), "got %d bytes back of %d, or other ones", len(back), len(sent))

		failing := start("fail")
		status := failing.Wait()
		assert.Equal(t, 1, status)
		assert.Contains(t, failing.Stderr(), "on purpose")
	})
}

func TestRoleCanBeFrozenAndKilled(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	onBothHosts(t, func(t *testing.T, _ rxe.Link, start starter) {
		echo := start("echo")
		echo.ReadLine()
		echo.Signal(syscall.SIGSTOP)
		_, err := echo.Write([]byte("x"))
		require.NoError(t, err)
		answered := make(chan error, 1)
		go func() {
			_, err := echo.Read(make([]byte, 1))
			answered <- err
		}()
		select {
		case err := <-answered:
			t.Fatalf("a frozen process answered: %v", err)
		case <-time.After(200 * time.Millisecond):
		}
		echo.Signal(syscall.SIGCONT)
		require.NoError(t, <-answered)
		echo.Kill()
		assert.Equal(t, 128+int(syscall.SIGKILL), echo.Wait())
	})
}

func TestProcessesEndWithTheirTest(t *testing.T) {
	device.OnlyFull(t, "it tests the harness")
	rxe.RequireGuest(t)
	var pid string
	t.Run("start", func(t *testing.T) {
		pid = rxe.RequirePeer(t).Shell("sleep 1000 & echo $!; wait").ReadLine()
	})
	assert.Equal(t, 7, rxe.RequirePeer(t).Shell("while kill -0 "+pid+"; do sleep 0.1; done; exit 7").Wait())
}
