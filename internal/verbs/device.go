package verbs

import (
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// Device is the part of an open device that its lanes and endpoints consult.
type Device struct {
	// Caps is zero if the driver has no provider.
	Caps provider.Caps
	// Index is the kernel's number for the device, which rdma_cm also reports. It
	// is -1 without RDMA netlink.
	Index int
	// CacheChanges counts the AHs that ucm's cache has begun to make or close, and those that
	// it has finished with. While the two differ, a host may have two AHs or none.
	CacheChanges struct{ Begun, Ended atomic.Uint64 }

	failure atomic.Pointer[error]
	changes atomic.Uint64
}

// Err returns why the device can no longer be used, or nil.
func (d *Device) Err() error {
	if failure := d.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// Fail sets Err, unless it is set, and reports whether it did. The caller then
// wakes every lane.
func (d *Device) Fail(err error) bool { return d.failure.CompareAndSwap(nil, &err) }

// PortEvents counts the events about the device's ports: state, LID, P_Key and GID
// changes. What was read from a port holds while the count stays as it was before.
func (d *Device) PortEvents() uint64 { return d.changes.Load() }

// CountPortEvent adds one to PortEvents.
func (d *Device) CountPortEvent() { d.changes.Add(1) }

// LeftAtClose counts, by kind, the objects that were still open when their device
// was closed. The kernel frees them with the context, so no later count shows them.
var LeftAtClose [abi.ObjectMW + 1]atomic.Int64
