package sys

import (
	"encoding/binary"
	"math/bits"
	"runtime"
)

// NodeDir holds the RDMA device nodes.
const NodeDir = "/dev/infiniband"

// CheckPlatform returns [ErrUnsupported] where RDMA cannot be used.
func CheckPlatform() error {
	littleEndian := binary.NativeEndian.Uint16([]byte{1, 0}) == 1
	if runtime.GOOS != "linux" || bits.UintSize != 64 || !littleEndian {
		return ErrUnsupported
	}
	return nil
}
