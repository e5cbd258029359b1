package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"time"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/uverbs"
)

// runSelf runs the client against a server in this process, each with an
// adapter of its own.
func (c *client) runSelf(ctx context.Context, o *options) (err error) {
	o.device = pickDevice(ctx, *o)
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
	go func() { served <- newServer(o, a, io.Discard, io.Discard).serve(serverCtx, l) }()

	dialing, err := open(ctx, o)
	if err == nil {
		err = errors.Join(c.run(ctx, dialing, l.Addr().String()), dialing.Close())
	}
	// The server gets time to return its own error, which may be more specific.
	defer time.AfterFunc(interruptGrace/4, stopServer).Stop()
	if serverErr := <-served; serverErr != nil {
		err = errors.Join(err, fmt.Errorf("the server's end: %w", serverErr))
	}
	return err
}

// pickDevice returns the first device with an active port and an address, else the
// first with an active port, else the first usable one. -d overrides the choice.
func pickDevice(ctx context.Context, o options) string {
	devices, _ := uverbs.Devices() // opening the device reports the error
	if o.device != "" || len(devices) < 2 {
		return o.device
	}
	var active, usable string
	for _, d := range devices {
		o.device = d.Name
		source, err := defaultGID(ctx, o)
		switch {
		case err == nil && (source.Type == uverbs.GIDTypeIB || !source.GID.Addr().IsLinkLocalUnicast()):
			return d.Name
		case err == nil:
			active = cmp.Or(active, d.Name)
		case d.Err == nil:
			usable = cmp.Or(usable, d.Name)
		}
	}
	return cmp.Or(active, usable)
}

// defaultGID returns the source GID of the port that o selects. It uses scm, which needs no further node.
func defaultGID(ctx context.Context, o options) (uverbs.GIDEntry, error) {
	o.manager = "scm"
	a, err := open(ctx, &o)
	if err != nil {
		return uverbs.GIDEntry{}, err
	}
	source, err := a.DefaultGID()
	return source, errors.Join(err, a.Close())
}

// listenLocally takes a free port on an address that reaches the adapter. Loopback keeps
// others out, but rdma_cm cannot listen there alone.
func listenLocally(a manager.Adapter, managerName string) (manager.Listener, error) {
	source, err := a.DefaultGID()
	if err != nil {
		return nil, err
	}
	if managerName == "cma" {
		return a.Listen(":0")
	}
	own := source.GID.Addr()
	if own.IsLinkLocalUnicast() {
		own = own.WithZone(strconv.Itoa(source.Ifindex))
	}
	var failures []error
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback(), own} {
		l, err := a.Listen(netip.AddrPortFrom(addr, 0).String())
		if err == nil {
			return l, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}
