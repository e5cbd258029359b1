// Package defaults has the values that several packages must agree on.
package defaults

import "time"

// The defaults of both connection managers.
const (
	HandshakeTimeout = 20 * time.Second
	KeepAlive        = 30 * time.Second
	MaxPending       = 1024
)

// What an RC queue pair is given, ours or through rdma_cm the peer's.
const (
	// Retries is not 7, which soft-RoCE takes as "for ever": a dead path must fail.
	Retries = 6
	// RNRRetries means for ever: a slow receiver must not fail.
	RNRRetries = 7
)
