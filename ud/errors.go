package ud

import (
	"errors"
	"fmt"
)

var (
	// ErrTooLarge means that a datagram exceeds [Endpoint.MaxPayload], or the MTU
	// of the interface by which it would leave.
	ErrTooLarge = errors.New("datagram too large")
	// ErrAborted means that [Endpoint.Abort] was called.
	ErrAborted = errors.New("endpoint aborted")
)

// opError names the call that failed.
func opError(call string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("ud: %s: %w", call, err)
}
