package abi

// The object, methods and attributes of <rdma/mlx5_user_ioctl_cmds.h>.
const (
	objectUAR Object = 0x1008

	methodUARAlloc   method = 0x1000
	methodUARDestroy method = 0x1001

	attrUARHandle attrID = 0x1000
	attrUARType   attrID = 0x1001
	attrUAROffset attrID = 0x1002
	attrUARLength attrID = 0x1003
	attrUARPageID attrID = 0x1004
)

// UARType is how the CPU maps a UAR (enum mlx5_ib_uapi_uar_alloc_type).
type UARType uint64

// The types of UAR.
const (
	UARBlueFlame UARType = 0 // write-combining
	UARUncached  UARType = 1
)

// UAR is a page of an mlx5 device's doorbell registers.
type UAR struct {
	Handle Handle
	PageID uint32 // the device's number for it
	Offset uint64 // at which the node maps it
}

// AllocUAR allocates a UAR, always by ioctl.
func (c *Conn) AllocUAR(kind UARType) (uar UAR, err error) {
	var length uint32 // always one page
	uar.Handle, err = c.create(objectUAR, methodUARAlloc, attrUARHandle, func(cmd *command) {
		cmd.uint64(attrUARType, uint64(kind))
		cmd.out(attrUAROffset, Bytes(&uar.Offset))
		cmd.out(attrUARLength, Bytes(&length))
		cmd.out(attrUARPageID, Bytes(&uar.PageID))
	})
	return uar, err
}

// DestroyUAR frees a UAR that no queue uses.
func (c *Conn) DestroyUAR(uar Handle) error {
	return c.ioctl(objectUAR, methodUARDestroy, func(cmd *command) { cmd.object(attrUARHandle, uar) })
}

// UsesWrite reports whether commands go by write(), so that the ioctl may be missing.
func (c *Conn) UsesWrite() bool { return c.useWrite }
