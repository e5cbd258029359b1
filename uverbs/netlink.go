package uverbs

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
)

const (
	dumpAttempts  = 5
	attrTypeFlags = unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER
)

// netlinkAttrs is one reply's attributes by type.
type netlinkAttrs map[uint16][]byte

func (a netlinkAttrs) text(id uint16) string { return unix.ByteSliceToString(a[id]) }

// number reads an integer attribute; a missing or short one gives zero.
func (a netlinkAttrs) number(id uint16) uint64 {
	switch b := a[id]; len(b) {
	case 4:
		return uint64(binary.NativeEndian.Uint32(b))
	case 8:
		return binary.NativeEndian.Uint64(b)
	}
	return 0
}

func askNetlink(command, flags int, attrs ...*nl.RtAttr) ([]netlinkAttrs, error) {
	req := nl.NewNetlinkRequest(command, flags)
	for _, attr := range attrs {
		req.AddData(attr)
	}
	messages, err := req.Execute(unix.NETLINK_RDMA, 0)
	if err != nil {
		return nil, err
	}
	return parseReplies(messages)
}

func parseReplies(messages [][]byte) ([]netlinkAttrs, error) {
	replies := make([]netlinkAttrs, len(messages))
	for i, message := range messages {
		parsed, err := nl.ParseRouteAttr(message)
		if err != nil {
			return nil, err
		}
		replies[i] = netlinkAttrs{}
		for _, attr := range parsed {
			replies[i][attr.Attr.Type&^attrTypeFlags] = attr.Value
		}
	}
	return replies, nil
}

func dumpDevices() ([]netlinkAttrs, error) { return askNetlink(abi.NetlinkGetDevices, unix.NLM_F_DUMP) }

func fromNetlink() ([]candidate, error) {
	devices, err := dumpDevices()
	if err != nil {
		return nil, err
	}
	return settleDump(devices)
}

// settleDump finds the nodes of a dump's devices, and starts over while the next
// dump differs. The kernel sends one device to a page and resumes by position,
// so a device that goes meanwhile hides another, and no flag tells of that.
func settleDump(devices []netlinkAttrs) ([]candidate, error) {
	sameDevice := func(a, b netlinkAttrs) bool {
		return a.number(abi.NetlinkDeviceIndex) == b.number(abi.NetlinkDeviceIndex)
	}
	for attempt := 1; ; attempt++ {
		found, findErr := findNodes(devices)
		next, err := dumpDevices()
		if err != nil {
			return nil, err
		}
		if attempt == dumpAttempts || slices.EqualFunc(devices, next, sameDevice) {
			return found, findErr
		}
		devices = next
	}
}

// findNodes fails with EINVAL if one of the devices has gone.
func findNodes(devices []netlinkAttrs) ([]candidate, error) {
	var found []candidate
	for _, device := range devices {
		c := candidate{name: device.text(abi.NetlinkDeviceName)}
		replies, err := askNetlink(abi.NetlinkGetNode, 0,
			nl.NewRtAttr(abi.NetlinkDeviceIndex, device[abi.NetlinkDeviceIndex]),
			nl.NewRtAttr(abi.NetlinkNodeType, nl.ZeroTerminated("uverbs")))
		switch {
		case errors.Is(err, unix.ENOENT), errors.Is(err, unix.EOPNOTSUPP):
			// Nobody serves the type "uverbs" for this device.
		case err != nil:
			return nil, err
		case len(replies) > 0:
			c.node = replies[0].text(abi.NetlinkNodeName)
			c.number = replies[0].number(abi.NetlinkNodeNumber)
			c.driver = abi.DriverID(replies[0].number(abi.NetlinkDriverID))
		}
		found = append(found, c)
	}
	return found, nil
}
