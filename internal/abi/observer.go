package abi

import "sync/atomic"

// closeObserver lets the leak check of test/rxe look into a context before
// closing it hides what was left there.
var closeObserver atomic.Pointer[func(*Conn)]

// ObserveClose sets the function that BeforeClose calls.
func ObserveClose(f func(*Conn)) { closeObserver.Store(&f) }

// BeforeClose is called by a context's owner when it starts to close it.
func (c *Conn) BeforeClose() {
	if f := closeObserver.Load(); f != nil {
		(*f)(c)
	}
}

// FD returns the node's descriptor.
func (c *Conn) FD() int { return c.fd }
