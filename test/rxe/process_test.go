package rxe_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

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
	onBothHosts(t, func(t *testing.T, link rxe.Link, start starter) {
		echo := start("echo", "a b", "-c")
		if got, want := echo.ReadLine(), link.Addr.String()+" [a b -c]"; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
		// More than the pipes hold, with nobody reading yet.
		sent := make([]byte, 300<<10)
		_, _ = rand.Read(sent)
		if _, err := echo.Write(sent); err != nil {
			t.Fatal(err)
		}
		if err := echo.CloseStdin(); err != nil {
			t.Fatal(err)
		}
		if status := echo.Wait(); status != 0 {
			t.Errorf("status %d", status)
		}
		if got, err := io.ReadAll(echo); err != nil || !bytes.Equal(got, sent) {
			t.Errorf("got %d bytes back of %d, or other ones: %v", len(got), len(sent), err)
		}

		failing := start("fail")
		if status := failing.Wait(); status != 1 || !strings.Contains(failing.Stderr(), "on purpose") {
			t.Errorf("status %d, stderr %q", status, failing.Stderr())
		}
	})
}

func TestRoleCanBeFrozenAndKilled(t *testing.T) {
	onBothHosts(t, func(t *testing.T, _ rxe.Link, start starter) {
		echo := start("echo")
		echo.ReadLine()
		echo.Signal(syscall.SIGSTOP)
		if _, err := echo.Write([]byte("x")); err != nil {
			t.Fatal(err)
		}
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
		if err := <-answered; err != nil {
			t.Fatal(err)
		}
		echo.Kill()
		if status := echo.Wait(); status != 128+int(syscall.SIGKILL) {
			t.Errorf("status %d after Kill", status)
		}
	})
}

func TestProcessesEndWithTheirTest(t *testing.T) {
	rxe.RequireGuest(t)
	var pid string
	t.Run("start", func(t *testing.T) {
		pid = rxe.RequirePeer(t).Shell("sleep 1000 & echo $!; wait").ReadLine()
	})
	if status := rxe.RequirePeer(t).Shell("while kill -0 " + pid + "; do sleep 0.1; done; exit 7").Wait(); status != 7 {
		t.Errorf("status %d", status)
	}
}
