package uverbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
)

// CommandRoute is the way that commands take to the kernel.
type CommandRoute uint8

const (
	// RouteAuto takes the ioctl, or write() where the ioctl is missing or refused.
	RouteAuto CommandRoute = iota
	// RouteIoctl keeps working after the process changes its credentials.
	RouteIoctl
	// RouteWrite works only while the process keeps the credentials that it
	// started with. GIDs are still read by ioctl, or else from sysfs.
	RouteWrite
)

// String returns "auto", "ioctl" or "write".
func (r CommandRoute) String() string {
	return enumName("CommandRoute", []string{"auto", "ioctl", "write"}, int(r))
}

// Config holds the options of [Open]. Nil means the defaults.
type Config struct {
	_ [0]func()
	// CommandRoute defaults to RouteAuto.
	CommandRoute CommandRoute
}

type deviceRef = verbs.DeviceRef

// Device is an open RDMA device. It owns every object made from it, and holds
// descriptors and parked goroutines until it is closed.
type Device struct {
	deviceRef
	name     string
	driver   abi.DriverID
	route    CommandRoute
	ioctlErr error // why the ioctl cannot be used, if so
	attr     DeviceAttr
	conn     *abi.Conn
	provider provider.Context // nil if the driver has none

	completions, async *eventFile
	events             eventQueue
	failed             chan struct{} // closed by fail

	// gate is read-held by queries and by the making of an object. Close takes
	// it to set closed, so after that no object appears.
	gate      sync.RWMutex
	closed    bool
	closeOnce sync.Once

	registry registry
	// nextVector starts anywhere, so that processes with one CQ each differ too.
	nextVector atomic.Uint32
	// numbers maps a QP's number to it, until its rings are freed.
	numbers sync.Map
}

func (d *Device) shared() *verbs.Device { return verbs.DeviceOf(&d.deviceRef) }

// Open opens the named device. An empty name means the only usable one; if
// there are several, the error lists them.
//
// A device whose driver has no provider can be opened by name and queried, if
// its driver allows that. Making an object on it gives [errors.ErrUnsupported].
func Open(name string, cfg *Config) (*Device, error) {
	route := RouteAuto
	if cfg != nil {
		route = cfg.CommandRoute
	}
	if route > RouteWrite {
		return nil, fmt.Errorf("uverbs: %w", invalid("unknown %v", route))
	}
	c, err := choose(name)
	if err != nil {
		return nil, err
	}
	fd, _, err := c.open()
	if err != nil {
		return nil, failure(c.name, "open", err)
	}
	d := &Device{name: c.name, driver: c.driver, route: route, failed: make(chan struct{})}
	d.events.init()
	d.shared().Index = c.index
	if err := d.start(fd); err != nil {
		_ = d.release(fd)
		return nil, failure(c.name, "open", err)
	}
	return d, nil
}

func (d *Device) start(fd int) error {
	d.ioctlErr = abi.ProbeIoctl(fd, d.driver)
	switch {
	case d.ioctlErr != nil && d.route == RouteIoctl:
		return fmt.Errorf("%w; the kernel lacks it or a seccomp filter refuses it: allow it, or leave the "+
			"route to be chosen", d.ioctlErr)
	case d.ioctlErr != nil:
		d.route = RouteWrite
	case d.route == RouteAuto:
		d.route = RouteIoctl
	}
	d.conn = abi.NewConn(fd, d.driver, d.route == RouteWrite)

	asyncFD, err := d.makeContext()
	if err != nil {
		return err
	}
	d.attr.CompletionVectors = d.conn.Vectors()
	d.nextVector.Store(rand.Uint32())
	d.async, err = readEvents(asyncFD, d.dispatchAsync, d.fail)
	if err != nil {
		return err
	}
	channelFD, err := d.conn.CreateCompChannel()
	if err != nil {
		return err
	}
	d.completions, err = readEvents(channelFD, d.dispatchCompletion, d.fail)
	return err
}

func (d *Device) makeContext() (asyncFD int, err error) {
	open, unsupported := verbs.ProviderFor(d.driver)
	if unsupported == nil {
		d.provider, asyncFD, err = open(d.conn, host{d})
		if err == nil {
			d.attr, d.shared().Caps = deviceAttr(d.provider.Attr()), d.provider.Caps()
		}
		return asyncFD, err
	}
	asyncFD, err = d.conn.GetContext(abi.DriverData{})
	if err != nil {
		return 0, fmt.Errorf("%w, and %w", err, unsupported)
	}
	attr, err := d.conn.QueryDevice()
	if err != nil {
		_ = sys.Close(asyncFD)
	}
	d.attr = deviceAttr(attr)
	return asyncFD, err
}

// release undoes start, however far that got.
func (d *Device) release(fd int) error {
	d.completions.close()
	d.async.close()
	if d.provider != nil {
		d.provider.Release()
	}
	return sys.Close(fd)
}

// Name returns the kernel's name for the device.
func (d *Device) Name() string { return d.name }

// Driver returns the name of the device's kernel driver.
func (d *Device) Driver() string { return d.driver.String() }

// CommandRoute returns the route in use, which is never RouteAuto.
func (d *Device) CommandRoute() CommandRoute { return d.route }

// command runs f while the device cannot be closed.
func (d *Device) command(action string, f func() error) error {
	d.gate.RLock()
	defer d.gate.RUnlock()
	err := net.ErrClosed
	if !d.closed {
		err = f()
	}
	if err != nil {
		return failure(d.name, action, err)
	}
	return nil
}

// Close closes every object still open on the device, and then the device.
// Blocked calls return [net.ErrClosed]. Later calls of Close wait for the first,
// and return nil.
func (d *Device) Close() (err error) {
	d.closeOnce.Do(func() {
		d.gate.Lock()
		d.closed = true
		d.gate.Unlock()
		d.events.close()

		// What the kernel will not destroy now goes with the context, which
		// lasts until its node is closed and its last ring unmapped. Memory
		// may be unpinned only after that.
		var errs []error
		var stuck []*object
		for _, o := range d.registry.inClosingOrder() {
			verbs.LeftAtClose[o.kind].Add(1)
			if err := o.Close(); err != nil {
				errs, stuck = append(errs, err), append(stuck, o)
			}
		}
		var regions []*object
		for _, o := range stuck {
			o.abandon()
			if o.kind == abi.ObjectMR {
				regions = append(regions, o)
			}
		}
		errs = append(errs, d.release(d.conn.FD()))
		for _, o := range regions {
			o.self.(*MR).pins.Unpin()
		}
		err = errors.Join(errs...)
	})
	return err
}
