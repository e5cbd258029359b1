package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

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
		err = errors.Join(c.run(ctx, dialing, l.addr.String()), dialing.Close())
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

// listenLocally takes a free port on an address that reaches the adapter.
// Loopback keeps others out, but rdma_cm finds a device only by its own address.
func listenLocally(a *adapter, managerName string) (*listener, error) {
	source, err := a.DefaultGID()
	if err != nil {
		return nil, err
	}
	own := source.GID.Addr()
	if own.IsLinkLocalUnicast() {
		own = own.WithZone(strconv.Itoa(source.Ifindex))
	}
	addrs := []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback(), own}
	var failures []error
	if managerName == "cma" && source.Type == uverbs.GIDTypeIB {
		links, _ := net.Interfaces() // on failure, no address is found
		addrs = ipoibAddrs(links, source.GID)
		if len(addrs) == 0 {
			return nil, fmt.Errorf("%w: cma needs an IPoIB address on the port, and none was found", errors.ErrUnsupported)
		}
	} else if managerName == "cma" {
		slices.Reverse(addrs)
	}
	for _, addr := range addrs {
		l, err := a.listen(netip.AddrPortFrom(addr, 0).String())
		if err == nil {
			return l, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

// ipoibAddrs returns the routable addresses of the links whose hardware address ends in the GID's GUID.
func ipoibAddrs(links []net.Interface, gid uverbs.GID) (found []netip.Addr) {
	for _, link := range links {
		if !bytes.HasSuffix(link.HardwareAddr, gid[8:]) {
			continue
		}
		addrs, _ := link.Addrs() // on failure, no address is found
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
				found = append(found, prefix.Addr())
			}
		}
	}
	return found
}
