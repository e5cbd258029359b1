package abi

// The requests and attributes of <rdma/rdma_netlink.h> that discovery uses.
const (
	NetlinkGetDevices = netlinkDeviceClient | 1
	NetlinkGetNode    = netlinkDeviceClient | 15

	NetlinkDeviceIndex = 1
	NetlinkDeviceName  = 2
	NetlinkNodeType    = 69
	NetlinkNodeName    = 70
	NetlinkNodeNumber  = 72
	NetlinkDriverID    = 73

	netlinkDeviceClient = 5 << 10
)
