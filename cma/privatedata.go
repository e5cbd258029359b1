package cma

import (
	"bytes"
	"encoding/binary"

	"github.com/purerdma/purerdma/ud"
)

// The most private data, in bytes, that each of rdma_cm's messages carries. What
// arrives always has this length: the data that was sent, and then zeros.
const (
	MaxRequestData   = 56  // Dial
	MaxReplyData     = 196 // Accept
	MaxRejectData    = 148 // Reject of a connection
	MaxUDRequestData = 180 // DialUD
	MaxUDReplyData   = 136 // AcceptUD, and Reject of a UD request

	// MaxPrivateData fits every message.
	MaxPrivateData = MaxRequestData
)

// rdma_cm lets only an application reject. A refusal by this package travels as
// one, with the cause as text after this mark.
const refusalMark = "purerdma refuses: "

func refusal(why error) []byte {
	text := []byte(refusalMark + why.Error())
	return text[:min(len(text), MaxUDReplyData)]
}

func decodeRejection(privateData []byte) *RejectError {
	if reason, refused := bytes.CutPrefix(privateData, []byte(refusalMark)); refused {
		printable := func(r rune) rune {
			if r < ' ' || r > '~' {
				return -1
			}
			return r
		}
		return &RejectError{ByManager: true, Reason: string(bytes.Map(printable, reason))}
	}
	return &RejectError{PrivateData: bytes.Clone(privateData)}
}

// A UD look-up tells the listener nothing of the dialer's QP, and its reply
// always names the default Q_Key. So the last bytes of the padding, if the
// private data leaves them free, hold a mark and the sender's QPN and Q_Key.
const (
	trailerMark = "pRdm"
	trailerSize = len(trailerMark) + 8
)

// withTrailer returns privateData in a field of size bytes that ends in a
// trailer, or as it is if there is no room.
func withTrailer(privateData []byte, size int, qpn, qkey uint32) (field []byte, fits bool) {
	if len(privateData) > size-trailerSize {
		return privateData, false
	}
	field = make([]byte, size-trailerSize, size)
	copy(field, privateData)
	field = append(field, trailerMark...)
	field = binary.BigEndian.AppendUint32(field, qpn)
	return binary.BigEndian.AppendUint32(field, qkey), true
}

// takeTrailer returns peer with the QPN and Q_Key of field's trailer, which it
// turns back into padding. Without one it returns peer as it is.
func takeTrailer(field []byte, peer ud.Addr) ud.Addr {
	trailer := field[max(len(field)-trailerSize, 0):]
	numbers, marked := bytes.CutPrefix(trailer, []byte(trailerMark))
	if !marked || len(trailer) != trailerSize {
		return peer
	}
	told := peer.WithQPN(binary.BigEndian.Uint32(numbers)).WithQKey(binary.BigEndian.Uint32(numbers[4:]))
	if !told.IsValid() {
		return peer
	}
	clear(trailer)
	return told
}
