// Package provider is the seam between the verbs objects and a driver. A
// provider adds its driver's data to the commands that make and change queues,
// owns their memory, and posts and polls on it. The caller validates every
// request.
//
// # Locks
//
// A work queue is guarded by the lock of the CQ that completes it, the lane
// lock. The caller holds it for every method that says so, which lets Poll
// update the queues of the QPs that it finds. Those methods must not sleep,
// allocate or keep a pointer from their arguments, which may be on a stack. An
// SRQ has a lock of its own, and a provider guards anything else that lanes
// share, such as a register. Both come after the lane lock.
package provider

import (
	"errors"
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
)

// Driver describes a provider.
type Driver struct {
	ID abi.DriverID
	// Devices says in a few words what it is for.
	Devices string
	// SysfsFile is a file that only this driver puts in a device's sysfs
	// directory, which has no driver id.
	SysfsFile string
	Open      Open
	// Unsupported, if not nil, says why it cannot run on this architecture.
	Unsupported error
}

// Open makes the context on an open node, and returns its async event fd.
type Open func(conn *abi.Conn, host Host) (ctx Context, asyncFD int, err error)

// Host answers what the node alone cannot answer on every command route.
type Host interface {
	// IsRoCEv2 reports whether the GID at index has that type.
	IsRoCEv2(port, index int) (bool, error)
}

// Context makes a device's objects. Its methods may sleep and run concurrently.
// One that fails leaves nothing behind.
type Context interface {
	Caps() Caps
	// Attr returns the device's limits, as far as the provider can use them.
	Attr() abi.DeviceAttr
	NewPD() (abi.Handle, error)
	NewAH(pd abi.Handle, attr abi.AHAttr) (AH, error)
	NewCQ(abi.CQInit) (CQ, abi.CQInfo, error)
	NewQP(QPInit) (QP, abi.QPInfo, error)
	// NewSRQ is given the lock that the caller holds for PostRecv.
	NewSRQ(init abi.SRQInit, lock *sync.Mutex) (SRQ, abi.SRQInfo, error)
	// Destroy frees a kernel object. It gives EBUSY for an MR or a QP that a
	// window is bound to, if the device refuses that.
	Destroy(abi.Object, abi.Handle) error
	// Release frees what the context mapped, after its queues were released.
	Release()
}

// QPInit describes a new QP, with the provider's own objects for the handles.
type QPInit struct {
	abi.QPInit
	Sends, Recvs CQ
	Shared       SRQ // nil unless HasSRQ
}

// CQ is a completion ring. All its methods need the lane lock.
type CQ interface {
	// Poll moves completions into dst, setting every field, and returns their
	// number. It returns fewer than len(dst) only if the ring is then empty.
	Poll(dst []Completion) int
	// Watch returns nil if Poll would find a completion. Otherwise it returns a
	// word of the ring that keeps the value idle until one arrives. The caller may
	// read that word without the lock, until it calls Resize or Release.
	Watch() (word *uint32, idle uint32)
	// Arm asks for one event on the completion channel. events counts those that
	// have been read for this CQ so far.
	Arm(solicitedOnly bool, events uint32) error
	// Resize keeps the completions that are queued, and returns the new size. It
	// is the one method that sleeps under the lock. If it loses the ring, the CQ
	// looks empty and Arm fails until another Resize succeeds.
	Resize(size uint32) (uint32, error)
	// Release frees the ring, once the kernel's CQ is destroyed or abandoned.
	Release()
}

// The errors of a post that found too little room.
var (
	ErrFull = errors.New("work queue is full")
	// ErrNeverSignaled is for a send queue that polling cannot make room in.
	ErrNeverSignaled = errors.New("none of the requests in it is signalled, and this device frees a send's " +
		"slot only when a later completion is polled; set SendSignaled at least once in every SendDepth requests")
)

// RecvQueue is a ring of receives.
type RecvQueue interface {
	// PostRecv posts all the requests, at least one, or with ErrFull none. It
	// needs the lock of the receive lane, or of the SRQ.
	PostRecv([]Recv) error
}

// QP is a send ring and, unless the QP uses an SRQ, a receive ring.
type QP interface {
	RecvQueue
	// PostSend posts all the requests, at least one, with one doorbell. With
	// ErrFull or ErrNeverSignaled it posts none. Any other error is the
	// doorbell's, and leaves them queued. It needs the send lane's lock.
	PostSend([]Send) error
	// Modify changes the kernel's QP. It may sleep, and has no lane lock. During
	// a move to RESET nothing is posted.
	Modify(*abi.QPChange) error
	// Release frees the rings, after Detach. It may sleep, and has no lane lock.
	Release()

	// The rest need the locks of both lanes.

	// Attach lets the CQs find the QP, before anything is posted.
	Attach()
	// Reset drops the QP's completions and then empties its rings, after the
	// move to RESET.
	Reset()
	// Detach drops the QP's completions and undoes Attach, once the kernel's QP
	// is destroyed or abandoned. Nothing is posted after it.
	Detach()
}

// SRQ is a shared ring of receives.
type SRQ interface {
	RecvQueue
	SetLimit(limit uint32) error
	// Release frees the ring, after the Detach of every QP that used it. It
	// needs the SRQ's lock.
	Release()
}
