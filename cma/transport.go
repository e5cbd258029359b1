package cma

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
)

var description = &cm.Manager{
	Name: "cma", QKey: abi.CMUDQKey, Start: start,
	RequestData: MaxRequestData, ReplyData: MaxReplyData, RejectData: MaxRejectData,
	UDRequestData: MaxUDRequestData, UDReplyData: MaxUDReplyData,
}

// maxRefusals caps the cm_ids that wait to be refused. At the cap the reader takes
// no further request, and the kernel drops those beyond its own backlog.
const maxRefusals = 256

// transport is an adapter's event channel, with the goroutine that reads it. The
// reader sends only commands that the kernel answers at once.
type transport struct {
	*cm.Host
	node      *abi.CM
	destroyer *destroyer
	listen    func(c *id, on abi.Sockaddr) error
	stopped   chan struct{} // closed when the reader has ended

	watching sync.Mutex
	watch    *id // see WatchDevice

	// mu comes after every other lock of the package, and is never held across a command.
	mu sync.Mutex
	// ids has every live cm_id. Its keys are never reused, as the kernel's
	// numbers are, so a late event cannot reach the wrong one.
	ids          map[uint64]*id
	lastKey      uint64
	refusals     int // queued or running
	refusalLimit int
	refused      sync.Cond // signalled when refusals falls, and by Close
	err          error     // why no cm_id is made
}

func start(host *cm.Host) (cm.Transport, error) {
	node, err := abi.OpenCM(openNode)
	if err != nil {
		return nil, err
	}
	t := &transport{Host: host, node: node, listen: listen, stopped: make(chan struct{}), ids: map[uint64]*id{}, refusalLimit: maxRefusals}
	t.refused.L = &t.mu
	t.destroyer = newDestroyer(host.Device.Name(), verbs.DeviceOf(host.Device).Caps.Quirks, host.Log)
	host.DefaultPKeyIndex = t.ownPKeyIndex
	go t.read()
	t.WatchDevice()
	return t, nil
}

func openNode() (int, error) {
	const name = "rdma_cm"
	var major, minor uint32
	text, _ := os.ReadFile("/sys/class/misc/" + name + "/dev") // without it, the name alone must do
	if _, err := fmt.Sscanf(string(text), "%d:%d", &major, &minor); err == nil {
		number := sys.NodeNumber(major, minor)
		return sys.OpenNode(sys.FindNode(name, number), number)
	}
	fd, err := sys.OpenNode(filepath.Join(sys.NodeDir, name), 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, sys.ENODEV) {
		err = fmt.Errorf("%w; /sys does not list it either, so the host may need `modprobe rdma_ucm`", err)
	}
	return fd, err
}

func (t *transport) read() {
	defer close(t.stopped)
	err := t.node.ReadEvents(t.dispatch)
	if err != net.ErrClosed {
		t.Log.Warn("rdma_cm's events can no longer be read", "err", err)
	}
	t.stop(err)
	for _, c := range t.liveIDs() {
		c.owner.Fail(err)
	}
}

func (t *transport) stop(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.err = cause
	t.refused.Broadcast()
}

func (t *transport) dispatch(event *abi.CMEvent) {
	t.mu.Lock()
	for event.Type == abi.CMConnectRequest && t.refusals >= t.refusalLimit && t.err == nil {
		t.refused.Wait()
	}
	to := t.ids[event.Key]
	t.mu.Unlock()
	if to != nil {
		to.owner.handle(event, to)
	} else if event.Type == abi.CMConnectRequest {
		// Its listener has just gone, but reading the event made the cm_id ours.
		t.adopt(event, abi.PortSpaceTCP).Fail(record.ErrListenerClosed)
	}
}

func (t *transport) liveIDs() []*id {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.ids))
}

// WatchDevice binds a cm_id to the device just to hear of its removal and of a
// failover, on behalf of those that have none bound to it: UD endpoints and
// wildcard listeners. That needs an address, so each of those tries again.
func (t *transport) WatchDevice() {
	t.watching.Lock()
	defer t.watching.Unlock()
	if t.watch != nil {
		return
	}
	own, err := t.ownAddress()
	if err == nil {
		t.watch, _, err = t.bind(deviceWatch{t}, abi.PortSpaceIB, own)
	}
	if err != nil {
		t.Log.Debug("the device's removal would go unnoticed", "err", err)
	}
}

type deviceWatch struct{ t *transport }

func (deviceWatch) Fail(error) {}

func (w deviceWatch) handle(event *abi.CMEvent, _ *id) {
	if event.Type != abi.CMDeviceRemoval && event.Type != abi.CMAddrChange {
		return
	}
	go w.t.AbortUD(eventError(event))
	for _, c := range w.t.liveIDs() {
		if b, ok := c.owner.(*binding); ok && event.Type == abi.CMDeviceRemoval {
			b.Fail(errDeviceRemoved)
		}
	}
}

// Close destroys the watch, unanswered requests and disconnects, and the channel.
func (t *transport) Close() error {
	t.stop(net.ErrClosed)
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		t.destroyAll() // closing the node would, but all at once
		t.destroyer.run(func() { err = t.node.Close() })
		<-t.stopped
		t.destroyAll() // those that the reader has adopted meanwhile
	}()
	if stuck := t.destroyer.await(context.Background(), done); stuck != nil {
		return stuck
	}
	return err
}

func (t *transport) destroyAll() {
	for _, c := range t.liveIDs() {
		<-c.destroy(nil)
	}
}
