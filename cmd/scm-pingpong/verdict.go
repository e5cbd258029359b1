package main

import (
	"encoding/binary"
	"fmt"
)

// Where payloads do not come back, the server verifies them and says so in a
// verdict: how many it has found good, in 8 bytes, and then any fault as text.
const (
	countSize  = 8
	maxVerdict = 256
)

func appendVerdict(b []byte, good int, fault error) []byte {
	if b = binary.BigEndian.AppendUint64(b, uint64(good)); fault != nil {
		b = append(b, fault.Error()...)
	}
	return b[:min(len(b), maxVerdict)]
}

func parseVerdict(b []byte) (good int, err error) {
	if len(b) < countSize {
		return 0, fmt.Errorf("the server's verdict has only %d bytes", len(b))
	}
	if len(b) > countSize {
		return 0, serverFault(printable(b[countSize:]))
	}
	return int(binary.BigEndian.Uint64(b)), nil
}

// serverFault is what the server found wrong.
type serverFault string

func (f serverFault) Error() string { return "the server reports: " + string(f) }

// checkCount compares the last verdict with what was sent.
func checkCount(good, sent int) error {
	if good != sent {
		return fmt.Errorf("the server verified %d payloads of %d", good, sent)
	}
	return nil
}
