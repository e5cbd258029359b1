package uverbs

import (
	"cmp"
	"math/bits"
	"strconv"

	"github.com/purerdma/purerdma/internal/abi"
)

// MTU is the payload of one packet in bytes: 256, 512, 1024, 2048 or 4096.
type MTU int

// IsValid reports whether m is one of the five sizes.
func (m MTU) IsValid() bool { return m >= 256 && m <= 4096 && m&(m-1) == 0 }

// code returns the kernel's enum value, 1 to 5.
func (m MTU) code() uint8 { return uint8(bits.Len(uint(m) >> 8)) }

func mtuOf(code uint8) MTU {
	if code == 0 {
		return 0
	}
	return 128 << code
}

// PortState is the logical state of a port.
type PortState uint8

// The port states. Only an active port moves data.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDefer
)

// String returns the state's name, such as "ACTIVE".
func (s PortState) String() string {
	return enumName("PortState", []string{"", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"}, int(s))
}

// LinkLayer is the network under a port.
type LinkLayer uint8

// The link layers.
const (
	InfiniBand LinkLayer = iota + 1
	Ethernet
)

// String returns the link layer's name.
func (l LinkLayer) String() string {
	return enumName("LinkLayer", []string{"unspecified", "InfiniBand", "Ethernet"}, int(l))
}

// PortCaps holds the kernel's IB_UVERBS_PCF_* bits.
type PortCaps uint32

// PortAttr is the state of a port at the time of the query.
type PortAttr struct {
	_            [0]func()
	State        PortState
	LinkLayer    LinkLayer
	MaxMTU       MTU
	ActiveMTU    MTU
	MaxMessage   int // in bytes
	GIDTableLen  int
	PKeyTableLen int
	Caps         PortCaps
	LID, SMLID   uint16 // zero on RoCE
	LMC          uint8
	// The InfiniBand specification's codes for the link.
	PhysState, ActiveWidth, ActiveSpeed uint8
	// ActiveSpeedEx is ActiveSpeed with room for the codes above NDR's.
	ActiveSpeedEx uint32
	// NeedsGRH says that every [Path] from the port needs a GID, as on RoCE and on
	// an InfiniBand virtual function.
	NeedsGRH bool
}

// Port queries a port. Ports are numbered from 1.
func (d *Device) Port(port int) (attr PortAttr, err error) {
	err = d.command("query a port", func() error {
		if err := d.checkPort(port); err != nil {
			return err
		}
		a, err := d.conn.QueryPort(uint8(port))
		attr = PortAttr{
			State: PortState(a.State), LinkLayer: LinkLayer(a.LinkLayer),
			MaxMTU: mtuOf(a.MaxMTU), ActiveMTU: mtuOf(a.ActiveMTU), MaxMessage: int(a.MaxMsgSize),
			GIDTableLen: int(a.GIDTableLen), PKeyTableLen: int(a.PKeyTableLen), Caps: PortCaps(a.CapFlags),
			LID: a.LID, SMLID: a.SMLID, LMC: a.LMC,
			PhysState: a.PhysState, ActiveWidth: a.ActiveWidth, ActiveSpeed: a.ActiveSpeed,
			ActiveSpeedEx: cmp.Or(a.Speed, uint32(a.ActiveSpeed)),
			NeedsGRH:      a.Flags&abi.PortNeedsGRH != 0 || LinkLayer(a.LinkLayer) == Ethernet,
		}
		return err
	})
	return attr, err
}

// PKeys returns a port's table of partition keys, in which [QPAttr.PKeyIndex]
// counts. The top bit of a key means full membership, and a key whose other bits
// are zero is an empty entry. The kernel offers the table only in sysfs.
func (d *Device) PKeys(port int) ([]uint16, error) {
	attr, err := d.Port(port)
	if err != nil {
		return nil, err
	}
	keys := make([]uint16, attr.PKeyTableLen)
	for i := range keys {
		key, err := readSysfsNumber(portDir(d.name, port), "pkeys", strconv.Itoa(i))
		if err != nil {
			return nil, failure(d.name, "read the P_Key table", err)
		}
		keys[i] = uint16(key)
	}
	return keys, nil
}

func (d *Device) checkPort(port int) error { return checkRange("port", port, 1, d.attr.Ports) }
