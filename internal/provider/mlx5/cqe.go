package mlx5

import (
	"math/bits"

	"github.com/purerdma/purerdma/internal/provider"
)

const cqeSize = 64

// cqe is a completion queue entry. Its numbers are big-endian.
type cqe struct {
	_        [17]byte
	PathBits uint8
	_        [4]byte
	SLID     uint16
	Source   uint32 // the GRH bits, the service level and the sender's QP
	_        uint8
	Headers  uint8
	VLAN     uint16
	_        uint32
	Imm      uint32
	_        uint32
	Length   uint32
	_        [6]byte
	// The syndromes mean something only in an error's entry.
	VendorSyndrome, Syndrome uint8
	QPN                      uint32
	// Last holds the WQE's counter, the entry's kind and the owner bit. The device
	// writes it last.
	Last uint32
}

// The kinds of CQE.
const (
	kindSend           = 0
	kindRecvWriteImm   = 1
	kindRecv           = 2
	kindRecvImm        = 3
	kindRecvInvalidate = 4
	kindResized        = 5
	kindSendError      = 13
	kindRecvError      = 14
	kindInvalid        = 15
)

// The places in cqe.Last, as a little-endian CPU loads it.
const (
	ownerShift = 24
	kindShift  = 28
)

const (
	sourceHasGRH   = 3 << 28
	headersHasVLAN = 1 << 0
)

func (e *cqe) kind() uint32    { return e.Last >> kindShift }
func (e *cqe) counter() uint16 { return bits.ReverseBytes16(uint16(e.Last)) }
func (e *cqe) qpn() uint32     { return be32(e.QPN) & qpnMask }

func (e *cqe) isRecv() bool {
	return e.kind()-kindRecvWriteImm <= kindRecvInvalidate-kindRecvWriteImm || e.kind() == kindRecvError
}

// The syndromes of a receive that the device gave back to an SRQ.
const syndromeAborted, vendorPageFault = 0x22, 0x93

func (e *cqe) isPageFault() bool {
	return e.kind() == kindRecvError && e.Syndrome == syndromeAborted && e.VendorSyndrome == vendorPageFault
}

// statusGeneral is IB_WC_GENERAL_ERR.
const statusGeneral provider.Status = 21

// statuses maps a syndrome to enum ib_wc_status.
var statuses = [...]provider.Status{
	0x01: 1,  // local length
	0x02: 2,  // local QP operation
	0x04: 4,  // local protection
	0x05: 5,  // flushed
	0x06: 6,  // window bind
	0x10: 7,  // bad response
	0x11: 8,  // local access
	0x12: 9,  // remote invalid request
	0x13: 10, // remote access
	0x14: 11, // remote operation
	0x15: 12, // retries exceeded
	0x16: 13, // receiver-not-ready retries exceeded
	0x22: 16, // remote abort
}

func (e *cqe) describeError(c *provider.Completion) {
	c.Status, c.VendorError = statusGeneral, uint32(e.VendorSyndrome)
	if int(e.Syndrome) < len(statuses) && statuses[e.Syndrome] != provider.StatusSuccess {
		c.Status = statuses[e.Syndrome]
	}
}

// describeSender sets what only a datagram's completion has. On RoCE the device
// uses the fields of the LID and the level for other things.
func (e *cqe) describeSender(c *provider.Completion, roce bool) {
	source := be32(e.Source)
	c.SourceQPN = source & qpnMask
	if source&sourceHasGRH != 0 {
		c.Flags |= provider.HasGRH
	}
	switch {
	case !roce:
		c.SourceLID, c.ServiceLevel, c.PathBits = bits.ReverseBytes16(e.SLID), uint8(source>>24&0xf), e.PathBits&0x7f
	case e.Headers&headersHasVLAN != 0:
		c.ServiceLevel = uint8(bits.ReverseBytes16(e.VLAN) >> 13)
	}
}
