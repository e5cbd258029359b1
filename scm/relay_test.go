package scm_test

import (
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// The sizes of a handshake's messages, without private data.
const headerSize, confirmationSize = 148, 4

// step is a point in a handshake: how many of its bytes have been delivered.
type step int

const (
	beforeRequest      step = 0
	withinRequest      step = headerSize / 2
	beforeReply        step = headerSize
	withinReply        step = headerSize + headerSize/2
	beforeConfirmation step = 2 * headerSize
	withinConfirmation step = 2*headerSize + confirmationSize/2
)

var steps = map[string]step{
	"before REQ": beforeRequest, "within REQ": withinRequest, "before REP": beforeReply,
	"within REP": withinReply, "before RTU": beforeConfirmation, "within RTU": withinConfirmation,
}

// relay carries one handshake, and stops it at a step. It has then read the
// whole message from its sender. It passes a close on at any time, except behind
// a confirmation that it holds, since a UD dialer closes at once.
type relay struct {
	address string
	stopped chan struct{}
	// resume delivers a confirmation that it holds.
	resume func()
	// cut closes the connection to the listener.
	cut func()
}

func newRelay(t *testing.T, link device.Link, target string, at step) relay {
	t.Helper()
	l, err := net.Listen("tcp", cmtest.AnyPort(link.Addr))
	require.NoError(t, err)
	listener, err := net.Dial("tcp", target)
	require.NoError(t, err)
	resumed := make(chan struct{})
	r := relay{l.Addr().String(), make(chan struct{}), sync.OnceFunc(func() { close(resumed) }), func() { _ = listener.Close() }}

	var workers sync.WaitGroup
	// carry relays the messages that span these steps, and then all the rest.
	carry := func(to, from net.Conn, messages ...[2]step) {
		defer to.Close()
		var withheld []byte
		for _, span := range messages {
			message := make([]byte, span[1]-span[0])
			if _, err := io.ReadFull(from, message); err != nil {
				return
			}
			if span[0] <= at && at < span[1] {
				withheld = message[at-span[0]:]
				_, _ = to.Write(message[:at-span[0]])
				close(r.stopped)
				break
			}
			_, _ = to.Write(message)
		}
		if withheld != nil && at >= beforeConfirmation {
			<-resumed
			_, _ = to.Write(withheld)
		}
		_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
	}
	workers.Go(func() {
		if dialer, err := l.Accept(); err == nil {
			workers.Go(func() { carry(dialer, listener, [2]step{beforeReply, beforeConfirmation}) })
			carry(listener, dialer, [2]step{beforeRequest, beforeReply}, [2]step{beforeConfirmation, beforeConfirmation + confirmationSize})
		}
	})
	t.Cleanup(func() {
		_ = l.Close()
		r.cut()
		r.resume()
		workers.Wait()
	})
	return r
}

func (r relay) awaitStop(t *testing.T) {
	t.Helper()
	select {
	case <-r.stopped:
	case <-cmtest.Context(t).Done():
		t.Fatal("the handshake never reached its step")
	}
}
