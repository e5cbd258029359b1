package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/purerdma/purerdma/internal/sys"
)

// describe says which manager tried what. It passes nil through.
func (m *Manager) describe(err error, tried string, on ...any) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %s%s: %w", m.Name, tried, fmt.Sprint(on...), err)
}

// netError puts err where package net would: in a *net.OpError, whose Timeout
// method tells the truth.
func netError(op string, err error) error {
	return &net.OpError{Op: op, Net: "rdma", Err: WithTimeout(err)}
}

// WithTimeout returns err in the form that a net.OpError needs.
func WithTimeout(err error) error { return timeoutCause{err} }

// timeoutCause has the method that a net.OpError looks for without unwrapping.
type timeoutCause struct{ error }

func (c timeoutCause) Unwrap() error { return c.error }

func (c timeoutCause) Timeout() bool {
	return errors.Is(c.error, context.DeadlineExceeded) || errors.Is(c.error, os.ErrDeadlineExceeded) ||
		errors.Is(c.error, sys.ETIMEDOUT)
}

func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%d bytes of private data, and the limit is %d: %w", len(data), limit, os.ErrInvalid)
	}
	return nil
}
