package cmtest

import (
	"context"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
)

// Transport is what a handshake leads to.
type Transport string

// The transports.
const (
	RC     Transport = "RC"
	UD     Transport = "UD"
	Stream Transport = "stream"
)

// Side runs handshakes of any transport in the same way.
type Side struct {
	Adapter
	// Datagrams is the endpoint for all its UD handshakes.
	Datagrams *ud.Endpoint
}

// NewSide gives a a UD endpoint, which closes with it.
func NewSide(t testing.TB, a Adapter) Side {
	t.Helper()
	u, err := a.NewUD(nil)
	Check(t, err)
	return Side{a, u}
}

// Call dials. A stream takes no private data.
func (s Side) Call(ctx context.Context, transport Transport, address string, privateData []byte) (Line, error) {
	switch transport {
	case UD:
		return s.udLine(s.DialUD(ctx, s.Datagrams, address, privateData))
	case Stream:
		conn, err := s.DialStream(ctx, address, &rc.StreamConfig{ProbeTimeout: Patience, HelloTimeout: Patience})
		return Line{conn}, err
	}
	return rcLine(s.Dial(ctx, address, privateData, &rc.Config{ProbeTimeout: Patience}))
}

// Answer accepts a request for RC or UD.
func (s Side) Answer(ctx context.Context, req Request) (Line, error) {
	if req.IsUD() {
		return s.udLine(req.AcceptUD(ctx, s.Datagrams, nil))
	}
	return rcLine(req.Accept(ctx, nil, nil))
}

// Line is the outcome of a handshake. Closing one for UD forgets the peer.
type Line struct{ io.ReadWriteCloser }

// Ping sends a word to a peer that runs Echo, and checks what comes back.
func (l Line) Ping() error {
	const word = "ping"
	if _, err := l.Write([]byte(word)); err != nil {
		return err
	}
	got := make([]byte, len(word))
	if _, err := io.ReadFull(l, got); err != nil || string(got) == word {
		return err
	}
	return fmt.Errorf("the echo of %q is %q", word, got)
}

// Echo sends back what arrives until the line ends, and closes it. For UD it
// does nothing, because all peers share [EchoDatagrams].
func (l Line) Echo() {
	if _, shared := l.ReadWriteCloser.(datagramLine); shared {
		return
	}
	defer l.Close()
	_, _ = io.CopyBuffer(struct{ io.Writer }{l}, struct{ io.Reader }{l}, make([]byte, 4096))
}

// EchoDatagrams sends every datagram back until u is closed.
func EchoDatagrams(u *ud.Endpoint) {
	for p := make([]byte, u.MaxPayload()); ; {
		n, from, err := u.RecvFrom(context.Background(), p)
		if err != nil {
			return
		}
		_ = u.SendTo(context.Background(), p[:n], from) // its sender notices
	}
}

// EchoStreams runs Echo on every stream until l is closed.
func EchoStreams(l net.Listener) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go Line{conn}.Echo()
	}
}

type messageLine struct{ ep *rc.Endpoint }

func rcLine(ep *rc.Endpoint, err error) (Line, error) { return Line{messageLine{ep}}, err }

func (l messageLine) Close() error { return l.ep.Close() }

func (l messageLine) Write(p []byte) (int, error) {
	return len(p), l.ep.Send(context.Background(), p)
}

func (l messageLine) Read(p []byte) (int, error) { return l.ep.Recv(context.Background(), p) }

type datagramLine struct {
	u    *ud.Endpoint
	peer *ud.Peer
}

func (s Side) udLine(peer *ud.Peer, err error) (Line, error) {
	return Line{datagramLine{s.Datagrams, peer}}, err
}

func (l datagramLine) Close() error {
	l.u.Forget(l.peer.Addr)
	return nil
}

func (l datagramLine) Write(p []byte) (int, error) {
	return len(p), l.u.SendTo(context.Background(), p, l.peer.Addr)
}

func (l datagramLine) Read(p []byte) (int, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	n, _, err := l.u.RecvFrom(ctx, p)
	return n, err
}
