package main

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Where payloads are not echoed, the server verifies them and sends a status
// message: the number of correct payloads in 8 bytes, and then any fault as text.
const (
	countSize     = 8
	maxStatusSize = 256
)

var errServerFault = errors.New("the server reports")

func appendStatus(b []byte, good int, fault error) []byte {
	b = append(binary.BigEndian.AppendUint64(b, uint64(good)), errorText(fault)...)
	return b[:min(len(b), maxStatusSize)]
}

func parseStatus(b []byte) (good int, err error) {
	if len(b) < countSize {
		return 0, fmt.Errorf("the server's status has only %d bytes", len(b))
	}
	if len(b) > countSize {
		return 0, fmt.Errorf("%w: %s", errServerFault, printable(b[countSize:]))
	}
	return int(binary.BigEndian.Uint64(b)), nil
}

// checkCount compares the count in the last status with the number sent.
func checkCount(good, sent int) error {
	if good != sent {
		return fmt.Errorf("the server verified %d payloads of %d", good, sent)
	}
	return nil
}
