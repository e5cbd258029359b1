package mlx5_test

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/internal/connectx"
	"github.com/purerdma/purerdma/uverbs"
)

// This file lists all in which the traces of two providers may differ.

// A field is some bytes of an event's data.
type field struct {
	from, to int
	reason   string
}

var ringAndRecord = field{0, 16, "the addresses of the ring and of the doorbell record are the library's choice"}

// driverData gives the bytes of a command's driver data that may differ.
var driverData = map[string][]field{
	"CREATE_CQ":  {ringAndRecord},
	"CREATE_SRQ": {ringAndRecord},
	"RESIZE_CQ":  {{0, 8, "the address of the ring is the library's choice"}},
	"CREATE_QP":  {ringAndRecord, {32, 36, "libmlx5 finds a QP by a user index of its own, and the provider by its number"}},
}

var (
	dynamicUARs = field{24, 25, "where it uses no ioctl, the provider does not offer to allocate UARs"}
	userIndex   = field{32, 36, "the device repeats the QP's user index"}
)

// ignoredCommands carry no driver data to the device, and each library sends them when it likes.
var ignoredCommands = []string{
	"QUERY_DEVICE", "QUERY_PORT", "QUERY_GID_ENTRY", "QUERY_GID_TABLE", "ASYNC_EVENT_ALLOC", "CREATE_COMP_CHANNEL",
	"DESTROY_UAR", // the provider leaves that to the end of the context
}

// ignoredAttributes gives the fields of the kernel's own requests and answers that may differ.
var ignoredAttributes = map[string]string{
	"UserHandle": "it is the library's name for an object", "Channel": "it is a descriptor", "Resp.AsyncFD": "it is a descriptor", "FD": "it is a descriptor",
	"Vector":           "the caller of libibverbs chooses it, and package uverbs takes each in turn",
	"Resp.AsyncEvents": "the library reads every asynchronous event, and the C interpreter reads none",
	"Handle":           uarHandles, "Resp.Handle": uarHandles, "PD": uarHandles, "SendCQ": uarHandles, "RecvCQ": uarHandles, "SRQ": uarHandles,
}

const uarHandles = "UARs take handles too, and libmlx5 allocates some before it needs them"

// The device's opcodes whose WQEs have bytes without meaning, and those that have a remote address.
const (
	opcodeWrite, opcodeWriteImm, opcodeRead = 0x08, 0x09, 0x10
	opcodeCompareSwap, opcodeFetchAdd       = 0x11, 0x12
	opcodeUMR                               = 0x25
)

// unusedBytes gives the bytes of a send WQE that may differ. Both libraries leave
// in most of them what the ring held before.
func unusedBytes(wqe []byte, datagram bool) (fields []field) {
	data := 16
	switch opcode := wqe[3]; {
	case datagram:
		data = 64
		if binary.BigEndian.Uint32(wqe[44:])&0xfffff == 0 && wqe[30] >= 0xc0 {
			fields = append(fields, field{30, 32, "the UDP source port of a RoCE v2 path without a flow label is random"})
		}
	case opcode == opcodeWrite, opcode == opcodeWriteImm, opcode == opcodeRead:
		data = 32
	case opcode == opcodeCompareSwap:
		return nil
	case opcode == opcodeFetchAdd:
		return []field{{40, 48, "a fetch-and-add has nothing to compare with"}}
	case opcode == opcodeUMR:
		const unselected = "the request's mask does not select this field of the key"
		fields = []field{{65, 66, unselected}, {67, 68, unselected}, {72, 80, unselected}, {96, 128, unselected}}
		if len(wqe) == 128 { // it frees the key, and so sets no access, start or length
			fields = append(fields, field{66, 67, unselected}, field{80, 96, unselected})
		}
		return fields
	}
	if end := inlineEnd(wqe, data); end > 0 {
		fields = append(fields, field{end, len(wqe), "inline data is padded to 16 bytes"})
	}
	return fields
}

// inlineEnd returns where the inline data whose count is at the offset ends, or zero if there is none.
func inlineEnd(wqe []byte, offset int) int {
	if len(wqe) <= offset || wqe[offset] < 0x80 {
		return 0
	}
	return min(offset+4+int(binary.BigEndian.Uint32(wqe[offset:])&^(1<<31)), len(wqe))
}

// A canonical transcript has one line for each instruction, answer and event, with
// the bytes that may differ blanked.
type canonical struct {
	lines []string
	// uars has each host's commands that allocate and map UARs. libmlx5 allocates
	// shared ones before they are needed, so it may have more.
	uars [2][]string

	datagram map[uint32]bool // by the number of a QP

	staticUARs, noCombining, noBlueFlame bool
}

func (v variant) canonical(t transcript) *canonical {
	c := &canonical{
		datagram: map[uint32]bool{}, staticUARs: v.config.StaticUARs || v.config.NoIoctl,
		noCombining: v.config.NoWriteCombining, noBlueFlame: v.noBlueFlame,
	}
	for _, s := range t.Steps {
		c.lines = append(c.lines, fmt.Sprintf("host %d: %s", s.Host, s.Instruction))
		for _, e := range s.Events {
			c.add(s.Host, e)
		}
		c.lines = append(c.lines, "answer:"+decimal(s.Answer))
	}
	c.lines = append(c.lines, "end: "+t.Failure)
	return c
}

func (c *canonical) add(host int, e model.Event) {
	data, free := []byte(e.Data), []field(nil)
	switch e.Kind {
	case connectx.EventCommand:
		c.addCommand(host, e)
		return
	case connectx.EventCQE:
		free = []field{userIndex}
	case connectx.EventSendWQE:
		free = unusedBytes(data, c.datagram[e.Number])
	case connectx.EventRegister:
		if c.staticUARs && c.noCombining {
			e.Name = "" // libmlx5 asks for write combining even then, and the provider does not
		}
		if c.staticUARs && c.noBlueFlame {
			e.Index &^= 0x100 // libmlx5 still alternates between a register's halves
		}
		if len(data) > 8 {
			// The trace leaves out the blocks at the end that hold only zeros.
			size := int(data[7]) * 16
			data = append(data, make([]byte, max((size+63)&^63-len(data), 0))...)
			free = append(unusedBytes(data[:size], c.datagram[binary.BigEndian.Uint32(data[4:])>>8]),
				field{size, (size + 63) &^ 63, "BlueFlame copies whole blocks of the ring"})
		}
	}
	c.lines = append(c.lines, fmt.Sprintf("%s %s of context %d, number %#x, index %#x: %s",
		e.Kind, e.Name, e.Context, e.Number, e.Index, blanked(data, free)))
}

func (c *canonical) addCommand(host int, e model.Event) {
	const devx = 1
	if slices.Contains(ignoredCommands, e.Name) || e.Name == "GET_CONTEXT" && len(e.Data) > 8 && e.Data[8] == devx {
		return // libmlx5 first asks for DEVX, which the provider does not use and the model refuses
	}
	if e.Name == "CREATE_QP" {
		c.datagram[uint32(e.Attrs["Resp.QPN"])] = e.Attrs["Type"] == uint64(uverbs.UD)
	}
	attributes, free := maps.Clone(e.Attrs), driverData[e.Name]
	maps.DeleteFunc(attributes, func(name string, value uint64) bool { return value == 0 || ignoredAttributes[name] != "" })
	if e.Name == "GET_CONTEXT" && c.staticUARs {
		free = []field{dynamicUARs}
	}
	if e.Name == "MMAP" && c.staticUARs && c.noCombining {
		attributes["Offset"] &= 0xfffff // as for the stores to these pages
	}
	line := fmt.Sprintf("%s: error %d, %v, driver data %s, answer %x", e.Name, e.Errno, attributes, blanked(e.Data, free), []byte(e.Out))
	if e.Name == "ALLOC_UAR" || e.Name == "MMAP" {
		c.uars[host] = append(c.uars[host], line)
	} else {
		c.lines = append(c.lines, line)
	}
}

func blanked(data []byte, free []field) string {
	text := fmt.Appendf(nil, "%x", data)
	for _, f := range free {
		copy(text[2*f.from:], strings.Repeat(".", 2*(f.to-f.from)))
	}
	return string(text)
}

// difference describes the first one between libmlx5's transcript and another, or is empty.
func (c *canonical) difference(other *canonical) string {
	var instruction string
	for i, line := range c.lines[:min(len(c.lines), len(other.lines))] {
		if line != other.lines[i] {
			return fmt.Sprintf("after %s\nlibmlx5:  %s\nprovider: %s", instruction, line, other.lines[i])
		}
		if strings.HasPrefix(line, "host") {
			instruction = line
		}
	}
	for host, theirs := range c.uars {
		if ours := other.uars[host]; len(ours) > len(theirs) || !slices.Equal(ours, theirs[:len(ours)]) {
			return fmt.Sprintf("the UARs of host %d\nlibmlx5:  %q\nprovider: %q", host, theirs, ours)
		}
	}
	return ""
}
