// Package dcm is the codec of uDAPL's connection management messages. Its scm
// sends them over TCP and its ucm in datagrams, with one header.
package dcm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
)

// Values that the protocol fixes.
const (
	MaxPrivateData = 68
	UDQKey         = 0x78654321
	StartPSN       = 1
	// HeaderSize is the number of bytes before the private data.
	HeaderSize = 148
	// Version is the version that is sent.
	Version = 9
)

// Older versions, named for what each introduced.
const (
	versionOldest      = 6
	versionReadDepth   = 7
	versionShortHeader = 8
	versionMTU         = 9
)

// Offsets in the header.
const (
	offVersion   = 0
	offOp        = 2
	offLength    = 16
	offReadDepth = 28
	offMTU       = 32
	offLID       = 38
	offQPN       = 40
	offGID       = 44
	offType      = 63
)

const (
	minMTU, maxMTU, unstatedMTU = 256, 4096, 2048
	maxQPN                      = 1<<24 - 1
)

// Op is the kind of a message.
type Op uint16

// The ops that scm and ucm share.
const (
	OpRequest Op = 1 + iota
	OpReply
	OpReject // by the application
	OpRefuse // by the connection manager
	OpReady
)

// QPType is a queue pair's transport, numbered as in the verbs.
type QPType uint8

// The transports that the handshake connects.
const (
	RC QPType = 2
	UD QPType = 4
)

// Message is what a request or a reply says about its sender's queue pair.
type Message struct {
	Type        QPType
	QPN         uint32
	GID         [16]byte
	LID         uint16
	MTU         int // in bytes
	ReadDepth   uint8
	PrivateData []byte
	Extension
}

// CheckPrivateData refuses more bytes than a message carries.
func CheckPrivateData(n int) error {
	if n > MaxPrivateData {
		return fmt.Errorf("%d bytes of private data, and the limit is %d", n, MaxPrivateData)
	}
	return nil
}

// check holds both what is sent and what is received to the same rules.
func (m *Message) check() error {
	switch {
	case m.Type != RC && m.Type != UD:
		return fmt.Errorf("QP type %d is neither RC nor UD", m.Type)
	case m.QPN == 0 || m.QPN > maxQPN:
		return fmt.Errorf("QP number %#x is not between 1 and %#x", m.QPN, maxQPN)
	case m.GID == [16]byte{}:
		return errors.New("GID is zero")
	case m.MTU < minMTU || m.MTU > maxMTU || m.MTU&(m.MTU-1) != 0:
		return fmt.Errorf("MTU %d is not 256, 512, 1024, 2048 or 4096", m.MTU)
	}
	return CheckPrivateData(len(m.PrivateData))
}

// decodeQueuePair reads all of m but its private data from a whole header.
func (m *Message) decodeQueuePair(header []byte, version uint16) error {
	m.Type = QPType(header[offType])
	m.QPN = binary.BigEndian.Uint32(header[offQPN:])
	m.GID = [16]byte(header[offGID:])
	m.LID = binary.BigEndian.Uint16(header[offLID:])
	m.NeedsGRH = header[offFlags]&flagNeedsGRH != 0
	m.ReadDepth, m.MTU = math.MaxUint8, unstatedMTU
	if version >= versionReadDepth {
		m.ReadDepth = header[offReadDepth]
	}
	if version >= versionMTU {
		code := header[offMTU]
		if code < mtuCode(minMTU) || code > mtuCode(maxMTU) {
			return fmt.Errorf("unknown MTU code %d", code)
		}
		m.MTU = minMTU << (code - 1)
	}
	return m.check()
}

// putQueuePair writes the version, and all of m but its private data.
func (m *Message) putQueuePair(header []byte) {
	binary.BigEndian.PutUint16(header[offVersion:], Version)
	header[offReadDepth] = m.ReadDepth
	header[offMTU] = mtuCode(m.MTU)
	binary.BigEndian.PutUint16(header[offLID:], m.LID)
	binary.BigEndian.PutUint32(header[offQPN:], m.QPN)
	copy(header[offGID:], m.GID[:])
	header[offType] = byte(m.Type)
	if m.NeedsGRH {
		header[offFlags] |= flagNeedsGRH
	}
}

// mtuCode gives the verbs' enum value: 1 for 256 bytes up to 5 for 4096.
func mtuCode(mtu int) byte { return byte(bits.Len(uint(mtu / minMTU))) }

// finish writes the op and the length into header, and appends the private data.
func finish(header []byte, op Op, privateData []byte) []byte {
	binary.BigEndian.PutUint16(header[offOp:], uint16(op))
	binary.BigEndian.PutUint16(header[offLength:], uint16(len(privateData)))
	return append(header, privateData...)
}
