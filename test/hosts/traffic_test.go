package hosts_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

func open(t *testing.T, device string, cfg *scm.Config) *scm.Adapter {
	t.Helper()
	a, err := scm.Open(device, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	return a
}

func openFor(t *testing.T, host string) *scm.Adapter {
	t.Helper()
	a, err := scm.OpenFor(cmtest.Context(t), net.JoinHostPort(host, "1"), nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	return a
}

// handshake has server listen on host and answer one request, while dial goes
// to that host by the same spelling. It returns the errors of both sides.
func handshake[T any](t *testing.T, server *scm.Adapter, host string,
	dial func(context.Context, string) (T, error), accept func(context.Context, *scm.Request) (T, error),
) (dialed, accepted T, err error) {
	l, err := server.Listen(net.JoinHostPort(host, "0"))
	if err != nil {
		return dialed, accepted, err
	}
	ctx := cmtest.Context(t)
	wait := cmtest.Go(func() (none T, err error) {
		req, err := l.Next(ctx)
		if errors.Is(err, net.ErrClosed) {
			return none, nil // the dialer has failed before it got here
		} else if err != nil {
			return none, err
		}
		return accept(ctx, req)
	})
	dialed, dialErr := dial(ctx, net.JoinHostPort(host, strconv.Itoa(l.Addr().(*net.TCPAddr).Port)))
	closeErr := l.Close()
	accepted, err = wait()
	return dialed, accepted, errors.Join(dialErr, err, closeErr)
}

var payload = bytes.Repeat([]byte("minimal host "), 50)

func compare(got []byte, err error) error {
	if err == nil && !bytes.Equal(got, payload) {
		return fmt.Errorf("received %q", got)
	}
	return err
}

// A pingPong sends a message each way, and checks both.
type pingPong func() error

func connectRC(t *testing.T, client, server *scm.Adapter, host string) (pingPong, error) {
	dialed, accepted, err := handshake(t, server, host,
		func(ctx context.Context, address string) (*rc.Endpoint, error) {
			return client.Dial(ctx, address, nil, nil)
		},
		func(ctx context.Context, req *scm.Request) (*rc.Endpoint, error) { return req.Accept(ctx, nil, nil) })
	pass := func(from, to *rc.Endpoint) error {
		ctx, buf := cmtest.Context(t), make([]byte, 2*len(payload))
		if err := from.Send(ctx, payload); err != nil {
			return err
		}
		n, err := to.Recv(ctx, buf)
		return compare(buf[:n], err)
	}
	return func() error { return errors.Join(pass(dialed, accepted), pass(accepted, dialed)) }, err
}

// introduce makes a UD endpoint on each adapter, and returns each one's peer too.
func introduce(t *testing.T, client, server *scm.Adapter, host string) (near, far *ud.Endpoint, farPeer, nearPeer *ud.Peer, err error) {
	if near, err = client.NewUD(nil); err == nil {
		far, err = server.NewUD(nil)
	}
	if err == nil {
		farPeer, nearPeer, err = handshake(t, server, host,
			func(ctx context.Context, address string) (*ud.Peer, error) {
				return client.DialUD(ctx, near, address, nil)
			},
			func(ctx context.Context, req *scm.Request) (*ud.Peer, error) { return req.AcceptUD(ctx, far, nil) })
	}
	return near, far, farPeer, nearPeer, err
}

func connectUD(t *testing.T, client, server *scm.Adapter, host string) (pingPong, error) {
	near, far, farPeer, nearPeer, err := introduce(t, client, server, host)
	pass := func(from, to *ud.Endpoint, addr ud.Addr) error {
		ctx, buf := cmtest.Context(t), make([]byte, 2*len(payload))
		if err := from.SendTo(ctx, payload, addr); err != nil {
			return err
		}
		n, _, err := to.RecvFrom(ctx, buf)
		return compare(buf[:n], err)
	}
	return func() error { return errors.Join(pass(near, far, farPeer.Addr), pass(far, near, nearPeer.Addr)) }, err
}

var transports = []func(t *testing.T, client, server *scm.Adapter, host string) (pingPong, error){connectRC, connectUD}

// exchange runs a ping-pong by RC and then by UD, and returns the first failure.
func exchange(t *testing.T, client, server *scm.Adapter, host string) error {
	for _, connect := range transports {
		run, err := connect(t, client, server, host)
		if err == nil {
			err = run()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// works is the body of a situation in which nothing needs to be named.
func works(t *testing.T, _ []rxe.Link) {
	require.NoError(t, exchange(t, openFor(t, "localhost"), open(t, "", nil), "localhost"))
}

// openFails is the body of a situation in which every way to open gives one cause.
func openFails(cause error, words ...string) func(*testing.T, []rxe.Link) {
	return func(t *testing.T, _ []rxe.Link) { _ = expectOpenFails(t, cause, words...) }
}

func expectOpenFails(t *testing.T, cause error, words ...string) error {
	t.Helper()
	_, err := scm.Open("", nil)
	expect(t, err, cause, words...)
	assert.Equal(t, cause != os.ErrInvalid, errors.Is(err, uverbs.ErrUnavailable), "whether %q means that there is no RDMA", err)
	for _, other := range []error{uverbs.ErrNotLoaded, uverbs.ErrNoDevice, uverbs.ErrNoNode, errors.ErrUnsupported} {
		assert.False(t, other != cause && errors.Is(err, other), "the error is also %q", other)
	}
	assert.False(t, cause == uverbs.ErrNoNode && errors.Is(err, fs.ErrPermission), "a missing node is reported as forbidden too")
	_, forErr := scm.OpenFor(t.Context(), "localhost:1", nil)
	assert.ErrorIs(t, forErr, cause)
	assert.Equal(t, err.Error(), forErr.Error())
	return err
}

// expect holds an error to its cause and its words, and logs it for a reader.
func expect(t *testing.T, err, cause error, words ...string) {
	t.Helper()
	require.Error(t, err, "no error, want %q", cause)
	t.Log(err)
	assert.ErrorIs(t, err, cause)
	expectWords(t, err.Error(), words...)
}

func expectWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		assert.Contains(t, text, word)
	}
}

// remedy returns the quoted command in text that contains word.
func remedy(t *testing.T, text, word string) string {
	t.Helper()
	for _, match := range regexp.MustCompile("`([^`]*)`").FindAllStringSubmatch(text, -1) {
		if strings.Contains(match[1], word) {
			return match[1]
		}
	}
	t.Fatalf("no command with %q in: %s", word, text)
	return ""
}
