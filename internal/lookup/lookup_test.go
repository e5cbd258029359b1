package lookup

import (
	"context"
	"encoding/hex"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	anyPort  = netip.MustParseAddrPort("127.0.0.1:0")
	question = Question{Ethernet, [][16]byte{netip.MustParseAddr("192.0.2.2").As16(), {0: 0xfd, 15: 1}}, anyPort.Addr()}
	found    = Answer{Link: InfiniBand, GID: netip.MustParseAddr("fe80::1").As16(), LID: 513, QPN: 34, Port: 7000}
)

func ask(netip.Addr) (Question, error) { return question, nil }

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// serve runs a server until the test ends, and counts what it drops.
func serve(t *testing.T, addr netip.AddrPort, answer func(Question, netip.Addr) (Answer, error)) (*Server, *atomic.Int64) {
	s, err := Listen(addr)
	require.NoError(t, err)
	var running sync.WaitGroup
	var dropped atomic.Int64
	running.Go(func() { s.Serve(answer, func() { dropped.Add(1) }) })
	t.Cleanup(func() { s.Close(); running.Wait() })
	return s, &dropped
}

func always(Question, netip.Addr) (Answer, error) { return found, nil }

// script runs a server that gives each datagram to respond, which returns those to send back.
func script(t *testing.T, respond func(query message) [][]byte) netip.AddrPort {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(anyPort))
	require.NoError(t, err)
	var running sync.WaitGroup
	running.Go(func() {
		for b := make([]byte, 2048); ; {
			n, from, err := conn.ReadFromUDPAddrPort(b)
			if err != nil {
				return
			}
			query, err := decode(b[:n])
			assert.NoError(t, err)
			for _, reply := range respond(query) {
				_, _ = conn.WriteToUDPAddrPort(reply, from)
			}
		}
	})
	t.Cleanup(func() { conn.Close(); running.Wait() })
	return conn.LocalAddr().(*net.UDPAddr).AddrPort()
}

func answerTo(query message, a Answer) []byte {
	return (&message{kind: kindFound, nonce: query.nonce, Answer: a}).encode()
}

func TestFormatIsTheDocumentedOne(t *testing.T) {
	query := message{kind: kindQuery, nonce: nonce{1, 2, 3, 4, 5, 6, 7, 8}, Answer: Answer{Link: question.Link}, gids: question.GIDs}
	assert.Equal(t, "55434d3f"+"01010200"+"0102030405060708"+"00000000000000000000ffffc0000202"+"0000000000000000"+
		"fd000000000000000000000000000001"+strings.Repeat("00", 200), hex.EncodeToString(query.encode()))
	query.gids = slices.Repeat(question.GIDs, 10)
	crowded, err := decode(query.encode())
	require.NoError(t, err)
	assert.Equal(t, query.gids[:14], crowded.gids)
	assert.Equal(t, "55434d3f"+"01020100"+"0102030405060708"+"fe800000000000000000000000000001"+"00000022"+"0201"+"1b58",
		hex.EncodeToString(answerTo(query, found)))
	ticketed := found
	ticketed.Ticket = "abc"
	assert.Equal(t, append(answerTo(query, found), "abc"...), answerTo(query, ticketed))
	m, err := decode(answerTo(query, ticketed))
	require.NoError(t, err)
	assert.Equal(t, ticketed, m.Answer)
}

func TestWildcardServerAnswersFromTheAddressThatWasAsked(t *testing.T) {
	for _, wildcard := range []netip.Addr{{}, netip.IPv4Unspecified(), netip.MustParseAddr("127.0.0.2")} {
		asked := netip.MustParseAddr("127.0.0.2")
		s, _ := serve(t, netip.AddrPortFrom(wildcard, 0), func(q Question, local netip.Addr) (Answer, error) {
			assert.Equal(t, question, q)
			assert.Equal(t, asked, local)
			return found, nil
		})
		result, err := Query(patiently(t), netip.AddrPortFrom(asked, s.Addr().Port()), ask)
		require.NoError(t, err)
		assert.Equal(t, Result{found, anyPort.Addr()}, result)
	}
}

func TestClosedPortFailsAtOnce(t *testing.T) {
	s, _ := serve(t, anyPort, always)
	require.NoError(t, s.Close())
	_, err := Query(patiently(t), s.Addr(), ask)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestSilenceSaysWhatToOpen(t *testing.T) {
	addr := script(t, func(message) [][]byte { return nil })
	ctx, cancel := context.WithTimeoutCause(t.Context(), 50*time.Millisecond, os.ErrDeadlineExceeded)
	defer cancel()
	_, err := Query(ctx, addr, ask)
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.ErrorContains(t, err, "open UDP port "+strings.TrimPrefix(addr.String(), "127.0.0.1:"))
}

func TestQueryIsRepeatedAndSkipsWhatIsNotItsAnswer(t *testing.T) {
	queries := 0
	addr := script(t, func(query message) [][]byte {
		wrong, stranger := found, query
		wrong.QPN, stranger.nonce[0] = 99, query.nonce[0]+1
		if queries++; queries < 3 {
			return [][]byte{nil, []byte("hello"), query.encode(), answerTo(stranger, wrong), answerTo(query, Answer{})}
		}
		return [][]byte{answerTo(query, found)}
	})
	result, err := Query(patiently(t), addr, ask)
	require.NoError(t, err)
	assert.Equal(t, found, result.Answer)
}

func TestAnotherProtocolIsNotCalledSilence(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	queries := 0
	addr := script(t, func(message) [][]byte {
		if queries++; queries == 5 {
			cancel()
		}
		return [][]byte{[]byte("220 ready")}
	})
	_, err := Query(ctx, addr, ask)
	assert.ErrorContains(t, err, "no valid answer")
}

func TestRefusalStaysTextAndIsNoLargerThanTheQuery(t *testing.T) {
	s, _ := serve(t, anyPort, func(Question, netip.Addr) (Answer, error) {
		return Answer{}, errors.New("\x1b[2J." + strings.Repeat("é", 500))
	})
	_, err := Query(patiently(t), s.Addr(), ask)
	refusal, ok := errors.AsType[*Refusal](err)
	require.True(t, ok, "%v", err)
	assert.Equal(t, "\x1b[2J."+strings.Repeat("é", 105), refusal.Reason)
	assert.NotContains(t, err.Error(), "\x1b")
}

func TestServerAnswersOnlyWholeQueriesOfAnyVersion(t *testing.T) {
	s, dropped := serve(t, anyPort, always)
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(s.Addr()))
	require.NoError(t, err)
	defer conn.Close()
	query, later := message{kind: kindQuery}, message{kind: kindQuery, nonce: nonce{1}}
	ofVersion := func(m message, version byte) []byte {
		b := m.encode()
		b[offVersion] = version
		return b
	}
	bad := [][]byte{nil, query.encode()[:QuerySize-1], make([]byte, 2000), answerTo(query, found), ofVersion(query, 0)}
	for _, b := range append(bad, append(ofVersion(later, 2), "more"...)) {
		_, err := conn.Write(b)
		require.NoError(t, err)
	}
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
	b := make([]byte, 2048)
	n, err := conn.Read(b)
	require.NoError(t, err)
	assert.Equal(t, answerTo(later, found), b[:n])
	assert.EqualValues(t, len(bad), dropped.Load())
}

// countingServer counts queries, and not their repetitions, and answers with that count as the QPN.
func countingServer(t *testing.T, open <-chan struct{}) netip.AddrPort {
	seen := map[nonce]uint32{}
	return script(t, func(query message) [][]byte {
		if seen[query.nonce] == 0 {
			seen[query.nonce] = uint32(len(seen) + 1)
		}
		<-open
		a := found
		a.QPN = seen[query.nonce]
		return [][]byte{answerTo(query, a)}
	})
}

func TestCacheAsksOnceUntilItsAnswerIsTooOldOrForgotten(t *testing.T) {
	open := make(chan struct{})
	addr := countingServer(t, open)
	var c Cache
	find := func(maxAge time.Duration) uint32 {
		result, err := c.Find(patiently(t), addr, maxAge, ask)
		assert.NoError(t, err)
		return result.QPN
	}
	var all sync.WaitGroup
	for range 100 {
		all.Go(func() { assert.EqualValues(t, 1, find(Lifetime)) })
	}
	close(open)
	all.Wait()
	assert.EqualValues(t, 2, find(0))
	assert.EqualValues(t, 2, find(Lifetime))
	c.Forget(addr)
	assert.EqualValues(t, 3, find(Lifetime))
}

func TestCancelledCallerDoesNotFailThoseWhoShareItsQuery(t *testing.T) {
	open := make(chan struct{})
	addr := countingServer(t, open)
	var c Cache
	ctx, cancel := context.WithCancel(t.Context())
	var second sync.WaitGroup
	_, err := c.Find(ctx, addr, Lifetime, func(netip.Addr) (Question, error) {
		second.Go(func() {
			_, err := c.Find(patiently(t), addr, Lifetime, ask)
			assert.NoError(t, err)
		})
		time.AfterFunc(20*time.Millisecond, cancel)
		return question, nil
	})
	assert.ErrorIs(t, err, context.Canceled)
	close(open)
	second.Wait()
}

func TestFailureRemovesTheCachedAnswer(t *testing.T) {
	s, _ := serve(t, anyPort, always)
	var c Cache
	_, err := c.Find(patiently(t), s.Addr(), Lifetime, ask)
	require.NoError(t, err)
	require.NoError(t, s.Close())
	for _, maxAge := range []time.Duration{0, Lifetime} {
		_, err = c.Find(patiently(t), s.Addr(), maxAge, ask)
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
}

func TestCacheIsBounded(t *testing.T) {
	var c Cache
	addr := func(i int) netip.AddrPort { return netip.AddrPortFrom(anyPort.Addr(), uint16(i)) }
	for i := range MaxCached + 1 {
		_, q, _ := c.join(addr(i), Lifetime)
		c.settle(addr(i), q)
	}
	assert.Len(t, c.answers, MaxCached)
	assert.NotContains(t, c.answers, addr(0))
	assert.Empty(t, c.queries)
}

func FuzzDecode(f *testing.F) {
	query := message{kind: kindQuery, Answer: Answer{Link: Ethernet}, gids: question.GIDs}
	f.Add(query.encode())
	f.Add(answerTo(query, found))
	f.Add((&message{kind: kindRefused, reason: "no"}).encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := decode(b)
		if err != nil {
			require.Zero(t, m)
			return
		}
		if m.kind == kindQuery {
			longest := message{kind: kindRefused, reason: string(b) + string(b)}
			require.LessOrEqual(t, len(longest.encode()), len(b), "an answer is larger than its query")
		}
		again, err := decode(m.encode())
		require.NoError(t, err)
		m.version = version
		require.Equal(t, m, again)
	})
}
