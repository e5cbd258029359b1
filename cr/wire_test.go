package cr

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
)

var allOps = []dcm.Op{dcm.OpRequest, dcm.OpReply, dcm.OpReject, dcm.OpRefuse, dcm.OpReady}

const longHeader = 150 // before version 8

// captures returns the exchanges between two uDAPL endpoints, as messages in order.
func captures(t testing.TB) (exchanges [][][]byte) {
	text, err := os.ReadFile("testdata/exchanges.hex")
	require.NoError(t, err)
	for block := range strings.SplitSeq(string(text), "\n\n") {
		var messages [][]byte
		for line := range strings.Lines(block) {
			if fields := strings.Fields(line); fields[0] != "#" {
				b, err := hex.DecodeString(fields[1])
				require.NoError(t, err)
				messages = append(messages, b)
			}
		}
		if messages != nil {
			exchanges = append(exchanges, messages)
		}
	}
	if len(exchanges) != 4 {
		t.Fatalf("found %d exchanges, want 4", len(exchanges))
	}
	return exchanges
}

func captured(typ QPType, qpn uint32, depth uint8, privateData string) Message {
	m := message(typ, qpn, privateData)
	m.GID, m.LID, m.ReadDepth = netip.MustParseAddr("fe80::980c:34ff:fe94:35a9").As16(), 0, depth
	return m
}

func patched(b []byte, offset int, with ...byte) []byte {
	b = bytes.Clone(b)
	copy(b[offset:], with)
	return b
}

// asVersion rewrites a current message as an older peer would have sent it.
func asVersion(b []byte, version byte) []byte {
	b = patched(patched(b, 1, version), 32, 0)
	if version < 7 {
		b[28] = 0
	}
	if version < 8 {
		b = slices.Insert(b, 148, 0, 0)
	}
	return b
}

func TestCodecMatchesUDAPLByteForByte(t *testing.T) {
	x := captures(t)
	for _, c := range []struct {
		raw  []byte
		op   dcm.Op
		m    Message
		port uint16
	}{
		{x[0][0], dcm.OpRequest, captured(RC, 0x18, 4, "hello"), 0x8c6a},
		{x[0][1], dcm.OpReply, captured(RC, 0x16, 4, "welcome"), 7001},
		{x[1][0], dcm.OpRequest, captured(RC, 0x1c, 4, "hello"), 0xcd6e},
		{x[2][0], dcm.OpRequest, captured(UD, 0x20, 0, "hello"), 0xe66a},
		{x[2][1], dcm.OpReply, captured(UD, 0x1e, 0, "welcome"), 7003},
		{x[3][0], dcm.OpRequest, captured(RC, 0x24, 4, ""), 0xe086},
		{x[3][1], dcm.OpReply, captured(RC, 0x22, 4, ""), 7004},
	} {
		b, err := dcm.EncodeFrame(c.op, c.m.wire(), netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), c.port), dcm.Version)
		require.NoError(t, err)
		require.Equal(t, c.raw, b)
		f, err := dcm.DecodeFrame(c.raw, c.op)
		require.NoError(t, err)
		require.Equal(t, c.m, messageOf(f.Message))
	}
	require.Equal(t, x[1][1], dcm.RejectFrame(dcm.OpReject, x[1][0], []byte("busy")))
	require.Equal(t, x[0][2], readyWord)
	require.Equal(t, x[0][3], disconnectWord)
}

func TestIPv6SenderIsASockaddrIn6(t *testing.T) {
	b, err := dcm.EncodeFrame(dcm.OpRequest, message(RC, 1, "").wire(), netip.MustParseAddrPort("[fe80::2%lo]:258"), dcm.Version)
	require.NoError(t, err)
	require.Equal(t, []byte{10, 0, 1, 2, 8: 0xfe, 0x80, 23: 2, 27: 0}, b[64:92])
}

func TestEveryMTUHasItsVerbsCode(t *testing.T) {
	for i, mtu := range []int{256, 512, 1024, 2048, 4096} {
		m := message(RC, 1<<24-1, strings.Repeat("x", MaxPrivateData))
		m.MTU = mtu
		b := wire(t, dcm.OpReply, m)
		if int(b[32]) != i+1 {
			t.Errorf("MTU %d has code %d", mtu, b[32])
		}
		f, err := dcm.DecodeFrame(b, dcm.OpReply)
		require.NoError(t, err)
		require.Equal(t, m, messageOf(f.Message))
	}
}

func TestOlderVersions(t *testing.T) {
	x := captures(t)
	for _, c := range []struct {
		version, depth byte
		header         int
	}{{6, 255, 150}, {7, 4, 150}, {8, 4, 148}} {
		p, l := newListener(t, Config{})
		request := asVersion(x[0][0], c.version)
		want := captured(RC, 0x18, c.depth, "hello")
		want.MTU = 2048

		peer := rawDial(t, l.Addr())
		peer.write(request, []byte{0, c.version, 0, 5})
		r := next(t, l)
		require.Equal(t, want, r.Peer())
		require.NoError(t, r.Accept(bounded(t), message(RC, 2, "welcome")))
		reply := peer.read(c.header + len("welcome"))
		require.Equal(t, []byte{0, 9, 0, 2}, reply[:4])
		require.Equal(t, []byte("welcome"), reply[c.header:])

		peer = rawDial(t, l.Addr())
		peer.write(request)
		require.NoError(t, next(t, l).Reject([]byte("busy")))
		peer.expectClose(append(patched(patched(request[:148], 3, 3), 17, 4), "busy"...))

		peer, _, result := dialRaw(bounded(t), t, p, message(RC, 1, ""))
		peer.write(asVersion(x[0][1], c.version))
		d := receive(t, result)
		require.NoError(t, d.err)
		want.QPN, want.PrivateData = 0x16, []byte("welcome")
		require.Equal(t, want, d.r.Peer())
	}
}

func TestUDAPLsPaddedRetryKeepsItsPrivateData(t *testing.T) {
	for _, data := range []string{"", "h", "hello", strings.Repeat("xyz", 22)} {
		m := message(RC, 1, data)
		b := slices.Insert(wire(t, dcm.OpRequest, m), 148, []byte(data + "\x00\x00")[:2]...)
		f, err := dcm.DecodeFrame(b, dcm.OpRequest)
		require.NoError(t, err)
		require.Equal(t, m, messageOf(f.Message))
		if f.Size != len(b) {
			t.Errorf("private data %q: consumed %d of %d bytes", data, f.Size, len(b))
		}
	}
}

// malformed returns invalid variants of a valid request or reply.
func malformed(valid []byte) map[string][]byte {
	return map[string][]byte{
		"version 5":    patched(valid, 0, 0, 5),
		"version 10":   patched(valid, 0, 0, 10),
		"op 0":         patched(valid, 2, 0, 0),
		"op 6":         patched(valid, 2, 0, 6),
		"other role":   patched(valid, 3, 3-valid[3]),
		"RTU":          readyWord,
		"69 bytes":     append(patched(valid, 16, 0, 69), make([]byte, 69)...),
		"65535 bytes":  patched(valid, 16, 0xff, 0xff),
		"MTU 0":        patched(valid, 32, 0),
		"MTU 6":        patched(valid, 32, 6),
		"UC":           patched(valid, 63, 3),
		"zero QPN":     patched(valid, 40, 0, 0, 0, 0),
		"25-bit QPN":   patched(valid, 40, 1, 0, 0, 0),
		"zero GID":     patched(valid, 44, make([]byte, 16)...),
		"HTTP":         []byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"),
		"trailing":     append(bytes.Clone(valid), "junk"...),
		"long trailer": slices.Concat(valid, readyWord, make([]byte, 1000)),
	}
}

func FuzzDecode(f *testing.F) {
	for _, exchange := range captures(f) {
		for _, b := range exchange {
			f.Add(b)
		}
		f.Add(asVersion(exchange[0], 6))
	}
	for _, b := range malformed(wire(f, dcm.OpRequest, message(RC, 1, ""))) {
		f.Add(b)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		got, err := dcm.DecodeFrame(b, allOps...)
		switch {
		case err != nil:
			_, err = (&conn{in: b}).take(allOps...)
			require.ErrorIs(t, err, ErrProtocol)
			return
		case got.Size == 0:
			if len(b) >= longHeader+MaxPrivateData {
				t.Fatalf("still waiting after %d bytes", len(b))
			}
			return
		case got.Size > len(b) || len(got.PrivateData) > MaxPrivateData:
			t.Fatalf("%+v out of %d bytes", got, len(b))
		case got.Op != dcm.OpReady && len(got.PrivateData) != int(binary.BigEndian.Uint16(b[16:])):
			t.Fatalf("%d bytes of private data", len(got.PrivateData))
		}
		// However TCP splits a valid message, no part is an error.
		for n := range got.Size - (longHeader - headerSize) {
			if part, err := dcm.DecodeFrame(b[:n], allOps...); err != nil || part.Size != 0 {
				t.Fatalf("the first %d bytes give %+v, %v", n, part, err)
			}
		}
		if _, err := (&conn{in: b}).take(); !errors.Is(err, ErrProtocol) {
			t.Fatalf("an op that is not wanted gives %v", err)
		}
		if got.Op == dcm.OpRequest || got.Op == dcm.OpReply {
			again, err := dcm.DecodeFrame(wire(t, got.Op, messageOf(got.Message)), got.Op)
			require.NoError(t, err)
			require.Equal(t, messageOf(got.Message), messageOf(again.Message))
		}
	})
}
