//go:build !linux

package sys

// These stand in for the calls on RDMA devices, which are described where Linux
// has them. No device opens here, so most are never reached.

const ENODATA = EINVAL

func Close(int) error                                          { return ErrUnsupported }
func SetNonblock(int) error                                    { return ErrUnsupported }
func Ioctl(int, uint32, uint64, bool) Errno                    { return EOPNOTSUPP }
func WritePinned(int, uint64, int, bool) Errno                 { return EOPNOTSUPP }
func MapShared(int, uint64, int) ([]byte, error)               { return nil, ErrUnsupported }
func Unmap([]byte)                                             {}
func Yield()                                                   {}
func MemlockLimit() (uint64, bool)                             { return 0, false }
func ListNodes() map[string]uint64                             { return nil }
func NodeNumber(uint32, uint32) uint64                         { return 0 }
func FindNode(string, uint64) string                           { return "" }
func OpenNode(string, uint64) (int, error)                     { return -1, ErrUnsupported }
func AskRDMANetlink(int, NetlinkAttrs) ([]NetlinkAttrs, error) { return nil, ErrUnsupported }
func ParseNetlinkList([]byte) ([]NetlinkAttrs, error)          { return nil, ErrUnsupported }
