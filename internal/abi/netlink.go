package abi

// The requests and attributes of <rdma/rdma_netlink.h> that the library uses.
const (
	NetlinkGetDevices = netlinkDeviceClient | 1
	NetlinkGetPort    = netlinkDeviceClient | 5
	NetlinkGetNode    = netlinkDeviceClient | 15
	NetlinkGetStats   = netlinkDeviceClient | 17

	NetlinkDeviceIndex    = 1
	NetlinkDeviceName     = 2
	NetlinkPortIndex      = 3
	NetlinkInterfaceIndex = 50
	NetlinkNodeType       = 69
	NetlinkNodeName       = 70
	NetlinkNodeNumber     = 72
	NetlinkDriverID       = 73
	NetlinkCounters       = 80
	NetlinkCounterName    = 82
	NetlinkCounterValue   = 83

	netlinkDeviceClient = 5 << 10
)
