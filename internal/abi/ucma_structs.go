package abi

import (
	"encoding/binary"
	"net/netip"
)

type cmCommand uint32

const (
	cmCreateID     cmCommand = 0
	cmDestroyID    cmCommand = 1
	cmBindIP       cmCommand = 2
	cmResolveIP    cmCommand = 3
	cmResolveRoute cmCommand = 4
	cmQueryRoute   cmCommand = 5
	cmConnect      cmCommand = 6
	cmListen       cmCommand = 7
	cmAccept       cmCommand = 8
	cmReject       cmCommand = 9
	cmDisconnect   cmCommand = 10
	cmInitQPAttr   cmCommand = 11
	cmGetEvent     cmCommand = 12
	cmSetOption    cmCommand = 14
	cmJoinIP       cmCommand = 16
)

const (
	cmOptionLevelID = 0
	cmOptionTOS     = 0
	cmOptionAFOnly  = 2
)

// PortSpace is a set of rdma_cm's port numbers, and decides the transport.
type PortSpace uint16

// RC connections live in the TCP port space, and UD look-ups in the UDP one.
const (
	PortSpaceTCP PortSpace = 0x0106
	PortSpaceUDP PortSpace = 0x0111
	// PortSpaceIB is little used, so a port taken there is in nobody's way.
	PortSpaceIB PortSpace = 0x013f
)

// CMUDQKey is the Q_Key of the UDP port space.
const CMUDQKey = 0x01234567

// CMEventType is the kind of a [CMEvent].
type CMEventType uint32

// The kinds that this client can be told of.
const (
	CMAddrResolved    CMEventType = 0
	CMAddrError       CMEventType = 1
	CMRouteResolved   CMEventType = 2
	CMRouteError      CMEventType = 3
	CMConnectRequest  CMEventType = 4
	CMConnectResponse CMEventType = 5
	CMConnectError    CMEventType = 6
	CMUnreachable     CMEventType = 7
	CMRejected        CMEventType = 8
	CMEstablished     CMEventType = 9
	CMDisconnected    CMEventType = 10
	CMDeviceRemoval   CMEventType = 11
	CMMulticastJoin   CMEventType = 12
	CMMulticastError  CMEventType = 13
	CMAddrChange      CMEventType = 14
)

// CMID is the kernel's number for a cm_id. It is reused as soon as it is free.
type CMID uint32

// NoCMID is the number of no cm_id.
const NoCMID = ^CMID(0)

type cmHeader struct {
	Command cmCommand
	In, Out uint16
}

type cmCreateIDReq struct {
	Key      uint64
	Response uint64
	Space    PortSpace
	_        [6]byte
}

// cmIDReq is a command with an answer, about one cm_id.
type cmIDReq struct {
	Response uint64
	ID       CMID
	Argument uint32
}

// cmBareReq is a command with no answer, about one cm_id.
type cmBareReq struct {
	ID       CMID
	Argument uint32
}

type cmBindReq struct {
	Response uint64
	Addr     Sockaddr
	ID       CMID
}

type cmResolveReq struct {
	Source, Destination Sockaddr
	ID                  CMID
	TimeoutMS           uint32
}

type cmJoinReq struct {
	Response, Key uint64
	Addr          Sockaddr
	ID            CMID
}

type cmOptionReq struct {
	Value               uint64
	ID                  CMID
	Level, Name, Length uint32
}

// CMPrivateData is what a message carries for the peer's application.
type CMPrivateData struct {
	Data [256]byte
	Len  uint8
}

// Bytes returns the part that is in use.
func (p *CMPrivateData) Bytes() []byte { return p.Data[:p.Len] }

// Set copies up to 255 bytes in.
func (p *CMPrivateData) Set(data []byte) { p.Len = uint8(copy(p.Data[:255], data)) }

// CMConnParam is what a request or a reply says of its sender's QP. In an event
// the two depths are swapped already, and so are the receiver's.
type CMConnParam struct {
	QPN                                uint32
	_                                  uint32 // a Q_Key, which the kernel ignores for IP addresses
	Private                            CMPrivateData
	_                                  uint8
	ResponderResources, InitiatorDepth uint8
	FlowControl                        uint8
	Retries, RNRRetries                uint8
	valid                              uint8
}

// CMUDParam is what an event of the UDP port space carries.
type CMUDParam struct {
	QPN, QKey uint32
	Path      AHAttr
	Private   CMPrivateData
	_         [7]byte
}

type cmConnectReq struct {
	Param CMConnParam
	ID    CMID
	_     [12]byte
}

type cmAcceptReq struct {
	Key   uint64
	Param CMConnParam
	ID    CMID
	_     [12]byte
}

type cmRejectReq struct {
	ID   CMID
	Len  uint8
	_    [3]byte // a zero reason means the application's
	Data [256]byte
}

// CMEvent is one event of a channel.
type CMEvent struct {
	// Key is the one that the cm_id was made or accepted with. A request has
	// its listener's, and the ID of a new cm_id.
	Key  uint64
	ID   CMID
	Type CMEventType
	// Status is a negative errno, or the peer's positive reason for a refusal.
	Status int32
	// UD is valid in the UDP port space, and shares its memory with Conn's result.
	UD CMUDParam
	_  [12]byte
}

// CMRoute tells where a cm_id is bound, and to whom.
type CMRoute struct {
	// NodeGUID is the device's, in network order, or zero if it has none yet.
	NodeGUID      [8]byte
	_             [128]byte
	Local, Remote Sockaddr
	_             uint32
	Port          uint8
	_             [3]byte
	DeviceIndex   uint32
	_             uint32
}

// CMQPAttr is what the kernel wants a QP to be given on its way to a state.
type CMQPAttr struct {
	_                     [3]uint32
	PathMTU               uint32
	_                     [2]uint32
	RQPSN, SQPSN, DestQPN uint32
	_                     uint32
	Path                  AHAttr
	_                     [52]byte
	PKeyIndex             uint16
	_                     [4]byte
	MaxRdAtomic           uint8
	_                     [3]byte
	Timeout               uint8
	_                     [9]byte
}

const afInet, afInet6 = 2, 10 // Linux's address families

// Sockaddr is a sockaddr_in6, or a sockaddr_in at its start.
type Sockaddr struct {
	Family uint16
	Port   [2]byte
	IPv4   [4]byte
	IPv6   [16]byte
	// Scope is the interface of a link-local address.
	Scope uint32
}

// NewSockaddr encodes addr, whose zone the caller has turned into scope. The
// zero address gives the zero Sockaddr.
func NewSockaddr(addr netip.AddrPort, scope uint32) (s Sockaddr) {
	switch ip := addr.Addr(); {
	case ip.Is4():
		s.Family, s.IPv4 = afInet, ip.As4()
	case ip.Is6():
		s.Family, s.IPv6, s.Scope = afInet6, ip.As16(), scope
	}
	return s.WithPort(addr.Port())
}

// WithPort returns s with another port.
func (s Sockaddr) WithPort(port uint16) Sockaddr {
	binary.BigEndian.PutUint16(s.Port[:], port)
	return s
}

// AddrPort decodes all but the scope.
func (s Sockaddr) AddrPort() netip.AddrPort {
	ip := netip.AddrFrom16(s.IPv6)
	if s.Family == afInet {
		ip = netip.AddrFrom4(s.IPv4)
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(s.Port[:]))
}
