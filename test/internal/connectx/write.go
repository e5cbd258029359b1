package connectx

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// A writeCommand is a command of ib_user_verbs.h, which comes by write() or by INVOKE_WRITE.
type writeCommand struct {
	name                      CommandName
	requestSize, responseSize uint64 // the least that the caller must give
	run                       func(c *call, in []byte, out extent) error
}

const extended = 0x80000000

func command[Request, Response any](name CommandName, handler func(*call, *Request, *Response) error) writeCommand {
	run := func(c *call, in []byte, out extent) error {
		req := new(Request)
		decode(in, req)
		resp, err := handle(c, handler, req)
		if err != nil {
			return err
		}
		b := make([]byte, out.length) // uverbs_response zeroes the rest
		copy(b, encode(resp))
		return c.proc.write(out.addr, b)
	}
	return writeCommand{name, uint64(binary.Size(new(Request))), uint64(binary.Size(new(Response))), run}
}

// extendedCommand is for structures that have grown since their first sizes.
func extendedCommand[Request, Response any](name CommandName, requestSize, responseSize uint64, handler func(*call, *Request, *Response) error) writeCommand {
	cmd := command(name, handler)
	run := cmd.run
	return writeCommand{name, requestSize, responseSize, func(c *call, in []byte, out extent) error {
		if !allZero(in[min(uint64(len(in)), cmd.requestSize):]) {
			return unix.EOPNOTSUPP
		}
		c.responseLength = uint32(min(out.length, cmd.responseSize))
		return run(c, in, out)
	}}
}

var writeCommands = map[uint32]writeCommand{
	0:  command("GET_CONTEXT", getContext),
	1:  command("QUERY_DEVICE", queryDevice),
	2:  command("QUERY_PORT", queryPort),
	3:  command("ALLOC_PD", allocPD),
	4:  command("DEALLOC_PD", destroyer(kindPD)),
	5:  command("CREATE_AH", createAH),
	8:  command("DESTROY_AH", destroyer(kindAH)),
	9:  command("REG_MR", registerMR),
	11: command("REREG_MR", reregisterMR),
	13: command("DEREG_MR", destroyer(kindMR)),
	14: command("ALLOC_MW", allocMW),
	16: command("DEALLOC_MW", destroyer(kindMW)),
	17: command("CREATE_COMP_CHANNEL", eventFileMaker(kindChannel)),
	18: command("CREATE_CQ", createCQPlain),
	19: command("RESIZE_CQ", resizeCQ),
	20: command("DESTROY_CQ", destroyCQ),
	24: command("CREATE_QP", createQPPlain),
	25: command("QUERY_QP", queryQP),
	26: command("MODIFY_QP", modifyQP),
	27: command("DESTROY_QP", queueDestroyer(kindQP)),
	30: command("ATTACH_MCAST", attachMulticast),
	31: command("DETACH_MCAST", detachMulticast),
	32: command("CREATE_SRQ", createSRQ),
	33: command("MODIFY_SRQ", modifySRQ),
	34: command("QUERY_SRQ", querySRQ),
	35: command("DESTROY_SRQ", queueDestroyer(kindSRQ)),

	extended | 1:  extendedCommand("QUERY_DEVICE", 8, 184, queryDeviceExtended),
	extended | 18: extendedCommand("CREATE_CQ", 32, 16, createCQExtended),
	extended | 24: extendedCommand("CREATE_QP", 52, 40, createQPExtended),
	extended | 26: extendedCommand("MODIFY_QP", 112, 0, modifyQPExtended),
}

// findCommand follows uapi_get_method.
func (c *call) findCommand(number uint64) (writeCommand, error) {
	if number&^(extended|0xff) != 0 {
		return writeCommand{}, unix.EINVAL
	}
	cmd, known := writeCommands[uint32(number)]
	if !known {
		return cmd, unix.EOPNOTSUPP
	}
	c.name = cmd.name
	return cmd, nil
}

// decodeWrite follows ib_uverbs_write and verify_hdr.
func (c *call) decodeWrite() (func() error, error) {
	c.route = routeWrite
	message, err := c.proc.read(c.args[1], int(c.args[2]))
	if err != nil {
		return nil, err
	}
	var header struct {
		Command                       uint32
		InWords, OutWords             uint16
		Response                      uint64 // in a plain command, the request's first field
		DriverInWords, DriverOutWords uint16
		Reserved                      uint32
	}
	decode(message, &header)
	cmd, err := c.findCommand(uint64(header.Command))
	if err != nil {
		return nil, err
	}
	size, inWords, outWords := uint64(len(message)), uint64(header.InWords), uint64(header.OutWords)
	var in []byte
	var out extent
	if header.Command&extended != 0 {
		driverOut := 8 * uint64(header.DriverOutWords)
		switch {
		case size != 24+8*(inWords+uint64(header.DriverInWords)):
			return nil, unix.EINVAL
		case 8*inWords < cmd.requestSize:
			return nil, unix.ENOSPC
		case header.Reserved != 0, (header.Response == 0) != (outWords+driverOut == 0):
			return nil, unix.EINVAL
		case header.Response != 0 && 8*outWords < cmd.responseSize:
			return nil, unix.ENOSPC
		}
		in, c.driverIn = message[24:24+8*inWords], message[24+8*inWords:]
		out = extent{header.Response, 8 * outWords}
		c.driverOut = extent{out.addr + out.length, driverOut}
	} else {
		switch {
		case size != 4*inWords:
			return nil, unix.EINVAL
		case size < 8+cmd.requestSize, 4*outWords < cmd.responseSize:
			return nil, unix.ENOSPC
		}
		in, c.driverIn = message[8:8+cmd.requestSize], message[8+cmd.requestSize:]
		if cmd.responseSize > 0 {
			out = extent{header.Response, cmd.responseSize}
			c.driverOut = extent{out.addr + out.length, 4*outWords - out.length}
		}
	}
	return func() error { return cmd.run(c, in, out) }, nil
}
