package dcm

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
)

// The ops that only ucm has.
const (
	OpDisconnect   Op = 6 // DREQ
	OpDisconnected Op = 7 // DREP
)

const (
	// MaxDatagram is the size of the largest message of ucm.
	MaxDatagram = HeaderSize + MaxPrivateData
	// MaxLID is the last unicast LID. uDAPL indexes an array by LID, unchecked.
	MaxLID = 0xbfff
	// FamilyIPv6 marks an address that an application has given to uDAPL.
	FamilyIPv6 = 10

	offRetries = 31
)

// End is what a datagram says of its sender, or of its receiver.
type End struct {
	// HandshakeQPN, and the Port of 24 bits on it, are where messages go.
	HandshakeQPN, Port uint32
	// ID names the side's record. It is zero until the other side has been told.
	ID uint32

	// The queue pair that is being connected.
	Family uint16
	LID    uint16
	QPN    uint32
	GID    [16]byte
	Type   QPType
}

// endLayout has the offsets of an End's fields, which the header interleaves.
type endLayout struct{ port, portHigh, handshakeQPN, id, address int }

var sender, receiver = endLayout{4, 29, 8, 20, 36}, endLayout{6, 30, 12, 24, 64}

func (l endLayout) read(header []byte) End {
	address := header[l.address:]
	return End{
		HandshakeQPN: binary.BigEndian.Uint32(header[l.handshakeQPN:]),
		Port:         uint32(header[l.portHigh])<<16 | uint32(binary.BigEndian.Uint16(header[l.port:])),
		ID:           binary.BigEndian.Uint32(header[l.id:]),
		Family:       binary.LittleEndian.Uint16(address),
		LID:          binary.BigEndian.Uint16(address[2:]),
		QPN:          binary.BigEndian.Uint32(address[4:]),
		GID:          [16]byte(address[8:]),
		Type:         QPType(address[27]),
	}
}

func (l endLayout) write(header []byte, e *End) {
	binary.BigEndian.PutUint32(header[l.handshakeQPN:], e.HandshakeQPN)
	binary.BigEndian.PutUint16(header[l.port:], uint16(e.Port))
	header[l.portHigh] = byte(e.Port >> 16)
	binary.BigEndian.PutUint32(header[l.id:], e.ID)
	address := header[l.address:]
	binary.LittleEndian.PutUint16(address, e.Family)
	binary.BigEndian.PutUint16(address[2:], e.LID)
	binary.BigEndian.PutUint32(address[4:], e.QPN)
	copy(address[8:], e.GID[:])
	address[27] = byte(e.Type)
}

// Datagram is one message of ucm.
type Datagram struct {
	Op       Op
	From, To End
	// MTU is in bytes. Only in a request or a reply is it never zero.
	MTU       int
	ReadDepth uint8
	// Retries counts the times that the message was sent before. uDAPL takes
	// every request in which it is zero for a new one.
	Retries uint8
	// NeedsGRH is that of an [Extension].
	NeedsGRH    bool
	PrivateData []byte
}

// Encode returns the message's bytes. It must have MaxPrivateData at most.
func (d *Datagram) Encode() []byte {
	b := make([]byte, HeaderSize, HeaderSize+len(d.PrivateData))
	binary.BigEndian.PutUint16(b[offVersion:], Version)
	sender.write(b, &d.From)
	receiver.write(b, &d.To)
	b[offReadDepth], b[offRetries], b[offMTU] = d.ReadDepth, d.Retries, mtuCode(d.MTU)
	if d.NeedsGRH {
		b[offFlags] = flagNeedsGRH
	}
	return finish(b, d.Op, d.PrivateData)
}

// DecodeDatagram reads a message, which keeps no reference to b.
func DecodeDatagram(b []byte) (d Datagram, err error) {
	if len(b) < HeaderSize {
		return d, fmt.Errorf("%d bytes are fewer than a header's %d", len(b), HeaderSize)
	}
	version := binary.BigEndian.Uint16(b[offVersion:])
	if version < versionOldest || version > Version {
		return d, fmt.Errorf("version %d is not between %d and %d", version, versionOldest, Version)
	}
	if limit := headerSizeOf(version, OpRequest) + MaxPrivateData; len(b) > limit {
		return d, fmt.Errorf("%d bytes are more than a message's %d", len(b), limit)
	}
	d = Datagram{
		Op: Op(binary.BigEndian.Uint16(b[offOp:])), From: sender.read(b), To: receiver.read(b),
		ReadDepth: math.MaxUint8, Retries: b[offRetries], NeedsGRH: b[offFlags]&flagNeedsGRH != 0,
	}
	if version >= versionReadDepth {
		d.ReadDepth = b[offReadDepth]
	}
	if code := b[offMTU]; version >= versionMTU && code != 0 {
		if code > mtuCode(maxMTU) {
			return Datagram{}, fmt.Errorf("unknown MTU code %d", code)
		}
		d.MTU = minMTU << (code - 1)
	}
	if d.MTU == 0 && d.offersQueuePair() {
		d.MTU = unstatedMTU
	}
	// uDAPL leaves the request's length in a later message that has no private data.
	n := min(int(binary.BigEndian.Uint16(b[offLength:])), len(b)-HeaderSize, MaxPrivateData)
	if n > 0 && d.Op < OpReady {
		d.PrivateData = bytes.Clone(b[HeaderSize:][:n])
	}
	if err := d.check(); err != nil {
		return Datagram{}, err
	}
	return d, nil
}

func (d *Datagram) offersQueuePair() bool { return d.Op == OpRequest || d.Op == OpReply }

func (d *Datagram) check() error {
	switch from := &d.From; {
	case d.Op < OpRequest || d.Op > OpDisconnected:
		return fmt.Errorf("unknown op %d", d.Op)
	case max(from.LID, d.To.LID) > MaxLID:
		return fmt.Errorf("LID %#x is not a unicast one", max(from.LID, d.To.LID))
	case !d.offersQueuePair():
		return nil
	case from.Type != RC && from.Type != UD:
		return fmt.Errorf("QP type %d is neither RC nor UD", from.Type)
	case from.QPN == 0 || from.QPN >= maxQPN: // the last number stands for multicast
		return fmt.Errorf("QP number %#x is not between 1 and %#x", from.QPN, maxQPN-1)
	case from.ID == 0 || from.Port == 0:
		return fmt.Errorf("the sender has id %d and port %d, and neither may be zero", from.ID, from.Port)
	}
	return nil
}
