package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/uverbs"
)

type mode uint8

const (
	modeRC mode = iota
	modeUD
	modeStream
	modeConnections // the control connection of a --connections run
	modeMember      // a connection that such a run counts
)

type operation uint8

const (
	opSend operation = iota
	opWrite
	opRead
	opAtomic
)

var opNames = []string{"send", "write", "read", "atomic"}

// The limits apply to the flags, and to the plans that a server accepts.
const (
	maxBytes       = 256 << 20 // in flight at once
	maxDepth       = 4096
	maxIters       = min(1<<48, math.MaxInt)
	maxConnections = 100_000
	maxTimeout     = 24 * time.Hour
)

const (
	atomicSize = 8
	// A message up to this size is copied, and a larger one is not.
	copyLimit = 4096
	// With this much in flight, both ends together fit a memlock limit of 8 MiB.
	windowBytes = 2 << 20
)

// plan holds the client's choices. It is sent as the request's private data.
type plan struct {
	mode      mode
	op        operation
	bandwidth bool
	wait      uverbs.WaitMode
	mtu       uverbs.MTU
	size      int
	depth     int
	timeout   time.Duration
	iters     int
	// For modeMember: the group from the server's acceptData, and the index in it.
	group, index uint32
}

// The two differ, so that a peer that echoes private data is not taken for a
// server of ours.
const (
	planMagic   = "SCPP"
	acceptMagic = "SCPW"
	wireVersion = 1
)

// wirePlan is a plan in private data, big-endian. rdma_cm has room for 56 bytes.
type wirePlan struct {
	Magic         [4]byte
	Version       uint8
	Mode          mode
	Op            operation
	Bandwidth     bool
	Wait          uverbs.WaitMode
	_             uint8
	MTU           uint16
	Size, Depth   uint32
	TimeoutMillis uint32
	Iters         uint64
	Group, Index  uint32
}

// errForeign means private data that is not this program's.
var errForeign = errors.New("the peer is not scm-pingpong")

func (p plan) encode() []byte {
	data, _ := binary.Append(nil, binary.BigEndian, &wirePlan{ // fails only for a type of no fixed size
		Magic: [4]byte([]byte(planMagic)), Version: wireVersion, Mode: p.mode, Op: p.op, Bandwidth: p.bandwidth,
		Wait: p.wait, MTU: uint16(p.mtu), Size: uint32(p.size), Depth: uint32(p.depth),
		TimeoutMillis: uint32(p.timeout.Milliseconds()), Iters: uint64(p.iters), Group: p.group, Index: p.index,
	})
	return data
}

// decodePlan ignores what follows the plan, since rdma_cm pads private data.
func decodePlan(data []byte) (plan, error) {
	var w wirePlan
	if _, err := binary.Decode(data, binary.BigEndian, &w); err != nil || string(w.Magic[:]) != planMagic {
		return plan{}, errForeign
	}
	if w.Version != wireVersion {
		return plan{}, fmt.Errorf("the client speaks version %d, and the server %d", w.Version, wireVersion)
	}
	if w.Iters > maxIters { // before the conversion, which truncates on 32 bits
		return plan{}, fmt.Errorf("count %d is out of range", w.Iters)
	}
	p := plan{
		mode: w.Mode, op: w.Op, bandwidth: w.Bandwidth, wait: w.Wait, mtu: uverbs.MTU(w.MTU), size: int(w.Size),
		depth: int(w.Depth), timeout: time.Duration(w.TimeoutMillis) * time.Millisecond, iters: int(w.Iters),
		group: w.Group, index: w.Index,
	}
	return p, p.validate()
}

// validate's errors are short enough for a rejection to carry.
func (p plan) validate() error {
	many := p.mode == modeConnections || p.mode == modeMember
	switch {
	case p.mode > modeMember || int(p.op) >= len(opNames) || int(p.wait) >= len(waitNames):
		return fmt.Errorf("unknown mode %d, operation %d or wait %d", p.mode, p.op, uint8(p.wait))
	case p.mtu != 0 && !p.mtu.IsValid():
		return fmt.Errorf("%d is not an MTU", p.mtu)
	case p.size < 1 || p.size > maxBytes || p.op == opAtomic && p.size != atomicSize:
		return fmt.Errorf("size %d is out of range", p.size)
	case p.depth < 1 || p.depth > maxDepth:
		return fmt.Errorf("depth %d is out of range", p.depth)
	case p.iters < 1 || p.iters > maxIters || many && p.iters > maxConnections:
		return fmt.Errorf("count %d is out of range", p.iters)
	case p.timeout <= 0 || p.timeout > maxTimeout:
		return fmt.Errorf("timeout %v is out of range", p.timeout)
	case p.op != opSend && p.mode != modeRC:
		return fmt.Errorf("--op %s does not go with --ud, --stream or --connections", opNames[p.op])
	case p.bandwidth && p.mode != modeRC && p.mode != modeStream:
		return errors.New("--bw does not go with --ud or --connections")
	case many && p.size > copyLimit:
		return fmt.Errorf("--connections takes a size up to %d", copyLimit)
	case p.size > maxBytes/p.depth:
		return fmt.Errorf("size times depth is over %d MiB", maxBytes>>20)
	}
	return nil
}

// isEcho tells whether the plan needs only a server that sends messages back.
func (p plan) isEcho() bool {
	return (p.mode == modeRC || p.mode == modeUD) && p.op == opSend && !p.bandwidth
}

// String names the work, as in "RC write bandwidth".
func (p plan) String() string {
	name := "RC " + opNames[p.op]
	switch p.mode {
	case modeUD:
		name = "UD send"
	case modeStream:
		name = "RC stream"
	case modeConnections:
		name = "RC connections"
	}
	if p.bandwidth {
		name += " bandwidth"
	}
	return name
}

// acceptData is the private data of the server's reply.
type acceptData struct {
	group  uint32    // for the members of a --connections run
	memory rc.Remote // for one-sided operations
}

func (w acceptData) encode() []byte {
	data, _ := w.memory.AppendBinary(binary.BigEndian.AppendUint32([]byte(acceptMagic), w.group)) // never fails
	return data
}

func decodeAcceptData(data []byte) (w acceptData, err error) {
	data, ours := bytes.CutPrefix(data, []byte(acceptMagic))
	if !ours || len(data) < 4+rc.RemoteSize {
		return w, errForeign
	}
	w.group = binary.BigEndian.Uint32(data)
	return w, w.memory.UnmarshalBinary(data[4:][:rc.RemoteSize])
}
