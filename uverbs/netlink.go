package uverbs

import (
	"errors"
	"slices"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

const dumpAttempts = 5

func dumpDevices() ([]sys.NetlinkAttrs, error) { return sys.AskRDMANetlink(abi.NetlinkGetDevices, nil) }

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
func settleDump(devices []sys.NetlinkAttrs) ([]candidate, error) {
	sameDevice := func(a, b sys.NetlinkAttrs) bool {
		return a.Number(abi.NetlinkDeviceIndex) == b.Number(abi.NetlinkDeviceIndex)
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
func findNodes(devices []sys.NetlinkAttrs) ([]candidate, error) {
	var found []candidate
	for _, device := range devices {
		c := candidate{name: device.Text(abi.NetlinkDeviceName), index: int(device.Number(abi.NetlinkDeviceIndex))}
		replies, err := sys.AskRDMANetlink(abi.NetlinkGetNode, sys.NetlinkAttrs{
			abi.NetlinkDeviceIndex: device[abi.NetlinkDeviceIndex], abi.NetlinkNodeType: []byte("uverbs\x00"),
		})
		switch {
		case errors.Is(err, sys.ENOENT), errors.Is(err, sys.EOPNOTSUPP):
			// Nobody serves the type "uverbs" for this device.
		case err != nil:
			return nil, err
		case len(replies) > 0:
			c.node = replies[0].Text(abi.NetlinkNodeName)
			c.number = replies[0].Number(abi.NetlinkNodeNumber)
			c.driver = abi.DriverID(replies[0].Number(abi.NetlinkDriverID))
		}
		found = append(found, c)
	}
	return found, nil
}
