package uverbs

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// EventType is the kind of an asynchronous event.
type EventType uint32

// The event types, with the kernel's numbers.
const (
	EventCQError EventType = iota // the CQ overran, and a completion is lost
	EventQPFatal
	EventQPRequestError
	EventQPAccessError
	EventEstablished
	EventSQDrained
	EventPathMigrated
	EventPathMigrationError
	EventDeviceFatal
	EventPortActive
	EventPortError
	EventLIDChange
	EventPKeyChange
	EventSMChange
	EventSRQError
	EventSRQLimit
	EventQPLastRequest
	EventClientReregister
	EventGIDChange
)

var eventNames = []string{
	"CQ_ERR", "QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "COMM_EST", "SQ_DRAINED", "PATH_MIG",
	"PATH_MIG_ERR", "DEVICE_FATAL", "PORT_ACTIVE", "PORT_ERR", "LID_CHANGE", "PKEY_CHANGE", "SM_CHANGE",
	"SRQ_ERR", "SRQ_LIMIT_REACHED", "QP_LAST_WQE_REACHED", "CLIENT_REREGISTER", "GID_CHANGE",
}

// String returns the kernel's name for the type, such as "PORT_ERR".
func (t EventType) String() string { return enumName("EventType", eventNames, int(t)) }

// Event is an asynchronous event. The field for the thing that it concerns is
// set, and none is for the whole device. That object may be closed by now.
type Event struct {
	_    [0]func()
	Type EventType
	Port int
	CQ   *CQ
	QP   *QP
	SRQ  *SRQ
}

// String describes the event.
func (e Event) String() string {
	switch {
	case e.QP != nil:
		return fmt.Sprintf("%v on QP %d", e.Type, e.QP.Number())
	case e.Port != 0:
		return fmt.Sprintf("%v on port %d", e.Type, e.Port)
	}
	return e.Type.String()
}

const eventBacklog = 256

// eventQueue keeps the latest events for NextEvent.
type eventQueue struct {
	queue   chan Event
	closed  chan struct{}
	dropped atomic.Uint64
	// delivering keeps the calls of OnEvent and push apart, since either reader can fail.
	delivering sync.Mutex
}

func (q *eventQueue) init() {
	q.queue, q.closed = make(chan Event, eventBacklog), make(chan struct{})
}

func (q *eventQueue) close() { close(q.closed) }

// push never blocks, since its caller holds delivering and so is the only sender.
func (q *eventQueue) push(e Event) {
	if len(q.queue) == cap(q.queue) {
		select {
		case <-q.queue:
			q.dropped.Add(1)
		default:
		}
	}
	q.queue <- e
}

// NextEvent waits for the device's next asynchronous event. Each goes to one
// caller. Nobody has to ask: the latest 256 are kept, and none needs an
// acknowledgement.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	select {
	case <-d.events.closed:
	default:
		select {
		case e := <-d.events.queue:
			return e, nil
		case <-ctx.Done():
			return Event{}, ctx.Err()
		case <-d.events.closed:
		}
	}
	return Event{}, failure(d.name, "wait for an event", net.ErrClosed)
}

func (d *Device) dispatchAsync(raw abi.AsyncEvent) {
	e := Event{Type: EventType(raw.Type)}
	switch e.Type {
	case EventDeviceFatal:
		d.fail(e.Type.String())
		return
	case EventPortActive, EventPortError, EventLIDChange, EventPKeyChange, EventSMChange,
		EventClientReregister, EventGIDChange:
		e.Port = int(raw.Element)
		d.shared().CountPortEvent()
	default:
		switch target := d.registry.find(raw.Element).(type) {
		case *CQ:
			e.CQ = target
		case *QP:
			e.QP = target
		case *SRQ:
			e.SRQ = target
		default:
			return // closed since
		}
	}
	d.deliver(e)
}

// fail wakes every waiter with an error and delivers EventDeviceFatal, the first time.
func (d *Device) fail(evidence string) {
	if !d.shared().Fail(fmt.Errorf("the device has failed or was removed (%s): %w", evidence, sys.EIO)) {
		return
	}
	close(d.failed)
	for _, o := range d.registry.inClosingOrder() {
		if cq, ok := o.self.(*CQ); ok {
			cq.Wake()
		}
	}
	d.deliver(Event{Type: EventDeviceFatal})
}

func (d *Device) deliver(e Event) {
	d.events.delivering.Lock()
	defer d.events.delivering.Unlock()
	for _, qp := range d.concerned(e) {
		if onEvent := qp.onEvent.Load(); onEvent != nil {
			(*onEvent)(e)
		}
	}
	d.events.push(e)
}

// concerned returns the QPs that an event bears on.
func (d *Device) concerned(e Event) []*QP {
	if e.QP != nil {
		return []*QP{e.QP}
	}
	d.registry.mu.Lock()
	defer d.registry.mu.Unlock()
	var qps []*QP
	for _, o := range d.registry.objects {
		qp, ok := o.self.(*QP)
		switch {
		case !ok:
		case e.CQ != nil && e.CQ != qp.sendCQ && e.CQ != qp.recvCQ:
		case e.SRQ != nil && e.SRQ != qp.srq:
		case e.Port != 0 && e.Port != int(qp.port.Load()):
		default:
			qps = append(qps, qp)
		}
	}
	return qps
}

func (d *Device) dispatchCompletion(raw abi.CompEvent) {
	if cq, ok := d.registry.find(raw.CQ).(*CQ); ok {
		cq.lane().EventReceived()
	}
}
