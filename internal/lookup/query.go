package lookup

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/purerdma/purerdma/internal/sys"
)

// A query is repeated after firstInterval, and then after twice as long each time.
const firstInterval, longestInterval = 100 * time.Millisecond, time.Second

// Result is an Answer, and the local address that the query left from.
type Result struct {
	Answer
	Local netip.Addr
}

// Asker makes the question for a query that leaves from local.
type Asker func(local netip.Addr) (Question, error)

// Query asks the listener at addr until it answers or ctx ends. A closed port
// gives ECONNREFUSED at once, and a listener that declines a *[Refusal]. After
// silence the error wraps ctx's, or its cause if that is os.ErrDeadlineExceeded.
func Query(ctx context.Context, addr netip.AddrPort, ask Asker) (Result, error) {
	conn, err := dial(sys.OriginOf(ctx), addr)
	if err != nil {
		return Result{}, failed(addr, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	local := conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
	question, err := ask(local)
	if err != nil {
		return Result{}, err
	}
	query := message{kind: kindQuery, Answer: Answer{Link: question.Link}, gids: question.GIDs}
	_, _ = rand.Read(query.nonce[:]) // it never fails

	var answer message
	var foreign error // what was wrong with the last datagram that came instead
	err = os.ErrDeadlineExceeded
	for interval := firstInterval; errors.Is(err, os.ErrDeadlineExceeded); interval = min(2*interval, longestInterval) {
		_ = conn.SetReadDeadline(time.Now().Add(interval)) // if conn is closed, Write says so
		if _, err = conn.Write(query.encode()); err == nil {
			answer, err = await(conn, query.nonce, &foreign)
		}
	}
	switch {
	case err == nil && answer.kind == kindRefused:
		return Result{}, &Refusal{answer.reason}
	case err == nil:
		return Result{answer.Answer, local}, nil
	case ctx.Err() == nil:
		return Result{}, failed(addr, err)
	case foreign != nil:
		return Result{}, fmt.Errorf("UDP port %d of %v sent no valid answer to the look-up (%v): %w",
			addr.Port(), addr.Addr(), foreign, ended(ctx))
	}
	return Result{}, silence(ctx, addr)
}

// await reads until the answer with that nonce comes.
func await(conn *net.UDPConn, want nonce, foreign *error) (message, error) {
	b := make([]byte, QuerySize)
	for {
		n, err := conn.Read(b)
		if err != nil {
			return message{}, err
		}
		m, err := decode(b[:n])
		switch {
		case err != nil:
			*foreign = err
		case m.kind == kindQuery || m.nonce != want:
			*foreign = errors.New("it is not for this query")
		default:
			return m, nil
		}
	}
}

func failed(addr netip.AddrPort, err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	return fmt.Errorf("look-up on UDP port %d of %v: %w", addr.Port(), addr.Addr(), err)
}

func silence(ctx context.Context, addr netip.AddrPort) error {
	return fmt.Errorf("no answer to the look-up from %v; it needs a host that is up and an open UDP port %d, "+
		"and the listener's literal address needs no look-up: %w", addr.Addr(), addr.Port(), ended(ctx))
}

func ended(ctx context.Context) error {
	if cause := context.Cause(ctx); errors.Is(cause, os.ErrDeadlineExceeded) {
		return cause
	}
	return ctx.Err()
}

func dial(from sys.Origin, addr netip.AddrPort) (*net.UDPConn, error) {
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { err = from.Bind(fd) }) // it fails only for a closed socket
		return err
	}}
	return dialer.DialUDP(context.Background(), "udp", netip.AddrPort{}, addr)
}
