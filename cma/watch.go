package cma

import (
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/ud"
)

// watchDevice binds a cm_id to the device just to hear of its removal and of a
// failover, on behalf of those that have none bound to it: UD endpoints and
// wildcard listeners. That needs an address, so each of those tries again, from
// inside adapter.Do.
func (a *Adapter) watchDevice() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.watch != nil {
		return
	}
	own, err := a.base.GIDs.Pick(route.Want{})
	if err == nil {
		a.watch, _, err = a.bind(abi.PortSpaceIB, gidSockaddr(own.GIDEntry, 0))
	}
	if err != nil {
		a.base.Log.Debug("the device's removal would go unnoticed", "err", err)
		return
	}
	a.watch.handleWith(func(event *abi.CMEvent) {
		if event.Type == abi.CMDeviceRemoval || event.Type == abi.CMAddrChange {
			cause := eventError(event)
			a.channel.later(func() { a.passOn(cause) })
		}
	})
}

func (a *Adapter) passOn(cause error) {
	for _, child := range a.base.Children() {
		switch child := child.(type) {
		case *ud.Endpoint:
			child.Abort(cause)
		case *Listener:
			if cause == errDeviceRemoved {
				child.fail(cause)
			}
		}
	}
}
