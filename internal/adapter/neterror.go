package adapter

import (
	"context"
	"errors"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// NetError puts err where package net would: in a *net.OpError, whose Timeout
// method tells the truth.
func NetError(op string, err error) error {
	return &net.OpError{Op: op, Net: "rdma", Err: cause{err}}
}

// cause has the method that a net.OpError looks for, without unwrapping.
type cause struct{ error }

func (c cause) Unwrap() error { return c.error }

func (c cause) Timeout() bool {
	return errors.Is(c.error, context.DeadlineExceeded) || errors.Is(c.error, os.ErrDeadlineExceeded) ||
		errors.Is(c.error, unix.ETIMEDOUT)
}
