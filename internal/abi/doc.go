// Package abi holds the kernel's RDMA structures and is the one place that
// sends a command to a device node.
//
// It keeps no object state and checks no lifetimes: a caller must keep a Conn
// open, and a Handle alive, for as long as a call that names it runs. Every
// address that a command carries points into a pinned heap object, because a
// goroutine's stack can move between building a command and sending it.
package abi
