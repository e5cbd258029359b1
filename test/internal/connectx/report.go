package connectx

import (
	"encoding/hex"
	"net/netip"
)

// DeviceInfo describes a device.
type DeviceInfo struct {
	Name      string
	Node      string // the path under /dev/infiniband
	LinkLayer LinkLayer
	Ports     []PortInfo // port 1 comes first
}

// PortInfo describes a port and its network interface.
type PortInfo struct {
	Netdev                 string
	Ifindex                int
	MAC                    string
	Addr, Addr6, LinkLocal netip.Addr // the interface's first addresses; LinkLocal has no zone
	LID                    uint16     // InfiniBand only
	PKeys                  []uint16
	MTU                    int  // the active MTU in bytes
	Up                     bool // the port is active
}

// A Kind is a type of object: "pd", "mr", "mw", "cq", "qp", "srq", "ah",
// "uar", "channel" (a completion channel) or "async" (an async event file).
type Kind string

// Usage is what one context holds, or all of them.
type Usage struct {
	Context     int    `json:",omitempty"` // numbered from 1 in the order of creation
	Device      string `json:",omitempty"`
	PID         int    `json:",omitempty"` // the process that made the context
	Objects     map[Kind]int
	PinnedBytes int64
}

// Counts is the usage of the open contexts.
type Counts struct {
	Total    Usage
	Contexts []Usage
}

// A CommandName names a command as the kernel does, whichever route it takes:
// GET_CONTEXT, QUERY_DEVICE, QUERY_PORT, QUERY_GID_ENTRY, QUERY_GID_TABLE,
// INFO_HANDLES, ASYNC_EVENT_ALLOC, CREATE_COMP_CHANNEL, ALLOC_UAR, DESTROY_UAR,
// ALLOC_PD, DEALLOC_PD, REG_MR, REG_DMABUF_MR, REREG_MR, DEREG_MR,
// ALLOC_MW, DEALLOC_MW, CREATE_AH,
// DESTROY_AH, CREATE_CQ, RESIZE_CQ, DESTROY_CQ, CREATE_QP, MODIFY_QP, QUERY_QP,
// DESTROY_QP, CREATE_SRQ, MODIFY_SRQ, QUERY_SRQ, DESTROY_SRQ, ATTACH_MCAST,
// DETACH_MCAST, and MMAP for a mapping of the device.
type CommandName string

// A Mode says when the device acts. Commands are answered in every mode.
type Mode string

const (
	Running Mode = "running" // it polls the doorbells
	Stepped Mode = "stepped" // it acts only at a sync
	Idle    Mode = "idle"    // it consumes nothing, and forgets what was rung meanwhile
)

// An EventKind says what an [Event] records.
type EventKind string

const (
	// EventCommand has Name, Route, Errno, Attrs, Data (driver data in) and Out.
	EventCommand EventKind = "command"
	// EventSendWQE has the QP's Number, the 16-bit Index and the ds*16 bytes of Data.
	EventSendWQE EventKind = "send"
	// EventRecvWQE has the QP's Number, the 16-bit Index and the whole stride as Data.
	EventRecvWQE EventKind = "recv"
	// EventSRQWQE has the SRQ's Number, the entry's Index and the whole stride as Data.
	EventSRQWQE EventKind = "srq"
	// EventRecord is a doorbell record that differs from the last sync's. It has
	// the Name "qp", "cq" or "srq", that queue's Number, and 8 bytes of Data (4
	// for an SRQ). The model sets a new CQ's arm word to ffffffff.
	EventRecord EventKind = "record"
	// EventRegister has the UAR's page id as Number, the offset in the page as
	// Index, and Data: 8 bytes for a doorbell, or else whole blocks of 64 up to
	// the last byte that is not zero. Name is the mapping's type, "nc" or "wc".
	// A register keeps only its last store, so only the Stepped mode is exact.
	EventRegister EventKind = "register"
	// EventCQE has the CQ's Number, the producer Index and 64 bytes of Data.
	EventCQE EventKind = "cqe"
)

// An Event is one entry of the trace.
type Event struct {
	Kind    EventKind
	Context int
	Name    string `json:",omitempty"`
	Route   string `json:",omitempty"` // "method", "invoke", "write" or "mmap"
	Errno   int    `json:",omitempty"`
	// Attrs has the core request's fields, and the response's with "Resp."
	// before them. A field has the same name on every route.
	Attrs  map[string]uint64 `json:",omitempty"`
	Number uint32            `json:",omitempty"`
	Index  uint32            `json:",omitempty"`
	Data   Bytes             `json:",omitempty"`
	Out    Bytes             `json:",omitempty"`
}

// Bytes are hexadecimal in JSON.
type Bytes []byte

func (b Bytes) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, b), nil }

func (b *Bytes) UnmarshalText(text []byte) (err error) {
	*b, err = hex.AppendDecode(nil, text)
	return err
}
