package dcm_test

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/test/fixture/ucmwire"
)

func TestCapturedDatagramsEncodeToTheirOwnBytes(t *testing.T) {
	ops := map[dcm.Op]bool{}
	for _, capture := range ucmwire.Captures() {
		for i, m := range capture.Messages {
			d, err := dcm.DecodeDatagram(m.Bytes)
			require.NoError(t, err, "%s: message %d", capture.Title, i)
			assert.Equal(t, m.WithTrueLength(), d.Encode(), "%s: message %d", capture.Title, i)
			ops[d.Op] = true
		}
	}
	assert.Len(t, ops, 7, "the ops in the captures")
}

func TestCapturedReplyDecodesToItsFields(t *testing.T) {
	gid := netip.MustParseAddr("192.0.2.1").As16()
	d, err := dcm.DecodeDatagram(ucmwire.Captures()[0].Messages[1].Bytes)
	require.NoError(t, err)
	assert.Equal(t, dcm.Datagram{
		Op:   dcm.OpReply,
		From: dcm.End{HandshakeQPN: 0x22, Port: 7001, ID: 2, LID: 0x201, QPN: 0x23, GID: gid, Type: dcm.RC},
		To:   dcm.End{HandshakeQPN: 0x25, Port: 1, ID: 1, LID: 0x201, QPN: 0x26, GID: gid, Type: dcm.RC},
		MTU:  1024, ReadDepth: 2, PrivateData: []byte("welcome"),
	}, d)
}

// changedRequest returns the captured request with "hello", with bytes replaced from an offset on.
func changedRequest(offset int, with ...byte) []byte {
	b := bytes.Clone(ucmwire.Captures()[0].Messages[0].Bytes)
	return append(append(b[:offset:offset], with...), b[min(offset+len(with), len(b)):]...)
}

func TestPrivateDataIsNeverReadPastTheDatagram(t *testing.T) {
	for name, c := range map[string]struct {
		b    []byte
		want string
	}{
		"a reply that keeps the request's length": {ucmwire.Captures()[2].Messages[1].Bytes, ""},
		"a length beyond the datagram":            {changedRequest(16, 0xff, 0xff), "hello"},
		"a length short of the datagram":          {changedRequest(16, 0, 2), "he"},
		"an RTU with bytes after its header":      {changedRequest(2, 0, byte(dcm.OpReady)), ""},
	} {
		d, err := dcm.DecodeDatagram(c.b)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, string(d.PrivateData), name)
	}
}

func TestOlderDatagramsLeaveFieldsUnstated(t *testing.T) {
	for version, want := range map[byte]struct{ mtu, readDepth int }{6: {2048, 255}, 7: {2048, 4}, 8: {2048, 4}, 9: {1024, 4}} {
		d, err := dcm.DecodeDatagram(changedRequest(1, version))
		require.NoError(t, err)
		assert.Equal(t, want.mtu, d.MTU, "version %d", version)
		assert.EqualValues(t, want.readDepth, d.ReadDepth, "version %d", version)
	}
	d, err := dcm.DecodeDatagram(changedRequest(32, 0))
	require.NoError(t, err)
	assert.Equal(t, 2048, d.MTU)
}

func TestPortsHaveThreeBytes(t *testing.T) {
	d, err := dcm.DecodeDatagram(changedRequest(29, 2, 3))
	require.NoError(t, err)
	assert.Equal(t, []uint32{0x20001, 0x30000 + 7001}, []uint32{d.From.Port, d.To.Port})
}

func TestBadDatagramsAreRefusedWithTheirCause(t *testing.T) {
	for cause, b := range map[string][]byte{
		"0 bytes are fewer":   nil,
		"147 bytes are fewer": changedRequest(0)[:147],
		"217 bytes are more":  changedRequest(148, make([]byte, 69)...),
		"version 5":           changedRequest(1, 5),
		"version 10":          changedRequest(1, 10),
		"unknown op 0":        changedRequest(3, 0),
		"unknown op 8":        changedRequest(3, 8),
		"MTU code 6":          changedRequest(32, 6),
		"LID 0xc000":          changedRequest(38, 0xc0, 0),
		"LID 0xffff":          changedRequest(66, 0xff, 0xff),
		"QP type 3":           changedRequest(63, 3),
		"QP number 0x0":       changedRequest(43, 0),
		"QP number 0xffffff":  changedRequest(41, 0xff, 0xff, 0xff),
		"id 0":                changedRequest(23, 0),
		"port 0":              changedRequest(5, 0),
	} {
		_, err := dcm.DecodeDatagram(b)
		assert.ErrorContains(t, err, cause)
	}
}

func FuzzDecodeDatagram(f *testing.F) {
	for _, capture := range ucmwire.Captures() {
		for _, m := range capture.Messages {
			f.Add(m.Bytes)
		}
	}
	f.Add(changedRequest(1, 6))
	f.Fuzz(func(t *testing.T, b []byte) {
		d, err := dcm.DecodeDatagram(b)
		if err != nil {
			require.Zero(t, d)
			return
		}
		require.LessOrEqual(t, len(d.PrivateData), min(dcm.MaxPrivateData, int(binary.BigEndian.Uint16(b[16:]))))
		require.True(t, bytes.HasPrefix(b[dcm.HeaderSize:], d.PrivateData))
		again, err := dcm.DecodeDatagram(d.Encode())
		require.NoError(t, err)
		require.Equal(t, d, again)
	})
}
