package uverbs

import (
	"encoding/binary"

	"github.com/purerdma/purerdma/internal/abi"
)

// DeviceCaps holds the kernel's IB_UVERBS_DEVICE_* bits.
type DeviceCaps uint64

// DeviceAttr is a device's identity and limits.
type DeviceAttr struct {
	_                      [0]func()
	NodeGUID, SysImageGUID uint64
	FirmwareVersion        uint64
	VendorID, VendorPartID uint32
	HardwareVersion        uint32
	Caps                   DeviceCaps
	Ports                  int
	// Atomics tells whether the device has compare-and-swap and fetch-and-add.
	Atomics   bool
	MaxMRSize uint64
	// CompletionVectors counts the interrupts that CQs are spread over.
	CompletionVectors int

	// The most objects of each kind.
	MaxPD, MaxMR, MaxMW, MaxCQ, MaxQP, MaxSRQ, MaxAH, MaxMulticastGroups int
	// The most entries of one CQ, of one QP's queue and of one SRQ.
	MaxCQSize, MaxQPDepth, MaxSRQDepth int
	// The most SGEs in a request to a QP and to an SRQ.
	MaxSGE, MaxSRQSGE int
	// The most reads and atomics that a QP issues, and serves, at once.
	MaxReadsOut, MaxReadsIn int
}

func deviceAttr(a abi.DeviceAttr) DeviceAttr {
	return DeviceAttr{
		NodeGUID: binary.BigEndian.Uint64(a.NodeGUID[:]), SysImageGUID: binary.BigEndian.Uint64(a.SysImageGUID[:]),
		FirmwareVersion: a.FWVer, VendorID: a.VendorID, VendorPartID: a.VendorPartID, HardwareVersion: a.HWVer,
		Caps: DeviceCaps(a.CapFlags), Ports: int(a.PhysPortCnt), Atomics: a.AtomicCap != 0, MaxMRSize: a.MaxMRSize,
		MaxPD: int(a.MaxPD), MaxMR: int(a.MaxMR), MaxMW: int(a.MaxMW), MaxCQ: int(a.MaxCQ), MaxQP: int(a.MaxQP),
		MaxSRQ: int(a.MaxSRQ), MaxAH: int(a.MaxAH), MaxMulticastGroups: int(a.MaxMcastGrp),
		MaxCQSize: int(a.MaxCQE), MaxQPDepth: int(a.MaxQPWR), MaxSRQDepth: int(a.MaxSRQWR),
		MaxSGE: int(a.MaxSGE), MaxSRQSGE: int(a.MaxSRQSGE),
		MaxReadsOut: int(a.MaxQPInitRdAtom), MaxReadsIn: int(a.MaxQPRdAtom),
	}
}

// Attr returns the device's identity and limits, as read when it was opened.
func (d *Device) Attr() DeviceAttr { return d.attr }
