package abi

import (
	"sync"
	"unsafe"
)

var (
	// residents lie outside the heap and the stacks, so they need no pinning.
	residents [8]command
	// commands serves when all of those are taken, and those that stay for long.
	commands = sync.Pool{New: func() any { return new(command) }}
)

// newCommand returns an empty command that will not move, for one call. The caller
// must release it.
func newCommand(driver DriverID, object Object, m method) *command {
	for i := range residents {
		if c := &residents[i]; c.inUse.CompareAndSwap(false, true) {
			return c.start(driver, object, m)
		}
	}
	return newLastingCommand(driver, object, m)
}

// newLastingCommand is newCommand for a caller that keeps it.
func newLastingCommand(driver DriverID, object Object, m method) *command {
	c := commands.Get().(*command)
	c.pin(&c.arena[0])
	return c.start(driver, object, m)
}

func (c *command) start(driver DriverID, object Object, m method) *command {
	c.header = ioctlHeader{Length: uint16(unsafe.Sizeof(c.header)), Object: object, Method: m, Driver: driver}
	return c
}

// pin holds the whole object that b is in until release.
func (c *command) pin(b *byte) {
	c.pins.Pin(b)
	c.pinned = true
}

func (c *command) release() {
	clear(c.arena[:c.used])
	clear(c.outputs)
	c.brief, c.used, c.outputs = false, 0, c.outputs[:0]
	if c.pinned {
		c.pins.Unpin()
		c.pinned = false
	}
	if !c.inUse.Swap(false) {
		commands.Put(c)
	}
}
