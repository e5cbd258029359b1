package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"time"
)

// runSelf runs the client against a server in this process, each with an
// adapter of its own.
func (c *client) runSelf(ctx context.Context, o *options) (err error) {
	a, err := open(ctx, o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, a.Close()) }()
	l, err := listenLocally(a, o.manager)
	if err != nil {
		return err
	}
	serverCtx, stopServer := context.WithCancel(context.WithoutCancel(ctx))
	defer stopServer()
	served := make(chan error, 1)
	go func() { served <- newServer(o, a, io.Discard).serve(serverCtx, l) }()

	dialing, err := open(ctx, o)
	if err == nil {
		err = errors.Join(c.run(ctx, dialing, l.addr.String()), dialing.Close())
	}
	// The server may know more of a failure than the client was told.
	defer time.AfterFunc(interruptGrace/4, stopServer).Stop()
	if serverErr := <-served; serverErr != nil {
		err = errors.Join(err, fmt.Errorf("the server's end: %w", serverErr))
	}
	return err
}

// listenLocally takes a free port on an address that reaches the adapter.
// Loopback keeps others out, but rdma_cm finds a device only by its own address.
func listenLocally(a *adapter, m manager) (*listener, error) {
	source, err := a.DefaultGID()
	if err != nil {
		return nil, err
	}
	own := source.GID.Addr()
	if own.IsLinkLocalUnicast() {
		own = own.WithZone(strconv.Itoa(source.Ifindex))
	}
	addrs := []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback(), own}
	if m == managerCMA {
		slices.Reverse(addrs)
	}
	var failures []error
	for _, addr := range addrs {
		l, err := a.listen(netip.AddrPortFrom(addr, 0).String())
		if err == nil {
			return l, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}
