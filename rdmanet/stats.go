package rdmanet

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
)

// Stats holds the package's figures since the process started. It marshals to JSON.
type Stats struct {
	_ [0]func()
	// RDMA and TCP count the connections that Dial and Accept have returned.
	RDMA, TCP Counts
	// Fallbacks counts the dials that have connected by TCP in place of RDMA.
	Fallbacks Fallbacks
	// Refusals counts the look-ups to which a listener could offer no RDMA. A dialer
	// repeats one that has had no answer for 100 ms.
	Refusals uint64
	// HandshakesFailed counts the RDMA handshakes that did not complete, and
	// ConnectionsFailed the RDMA connections that did not close in good order.
	HandshakesFailed, ConnectionsFailed uint64
	// Traffic sums the counts of all RDMA connections, open and closed.
	Traffic rc.Stats
}

// add adds what a port counts.
func (s *Stats) add(port manager.Stats) {
	s.HandshakesFailed += port.Handshakes.HandshakesFailed
	s.ConnectionsFailed += port.ConnectionsFailed
	cm.AddRC(&s.Traffic, port.RC)
}

// Counts counts the connections of one transport.
type Counts struct {
	_                [0]func()
	Dialed, Accepted uint64
}

// Fallbacks counts fall-backs by their reason. A dial that goes by a remembered
// reason counts under it.
type Fallbacks struct {
	_ [0]func()
	// NoDevice: this host had no usable device or active port for the peer, or
	// could not open one in time.
	NoDevice uint64
	// NoResources: it was at a limit, such as that of locked memory.
	NoResources uint64
	// NotOffered: the peer's UDP port was closed, as a plain TCP server's is.
	NotOffered uint64
	// NoAnswer: the peer's UDP port did not answer.
	NoAnswer uint64
	// Refused: the listener answered that it has no device or resources.
	Refused uint64
	// Unreachable: it offered RDMA, and the handshake did not complete.
	Unreachable uint64
}

// reason is a field of Fallbacks.
type reason uint8

const (
	noDevice reason = iota
	noResources
	notOffered
	noAnswer
	refused
	unreachable
)

func (r reason) counter(f *Fallbacks) *uint64 {
	return [...]*uint64{&f.NoDevice, &f.NoResources, &f.NotOffered, &f.NoAnswer, &f.Refused, &f.Unreachable}[r]
}

func (s *Stats) transportOf(c net.Conn) *Counts {
	if IsRDMA(c) {
		return &s.RDMA
	}
	return &s.TCP
}

var figures struct {
	sync.Mutex
	Stats
}

func count(change func(*Stats)) {
	figures.Lock()
	defer figures.Unlock()
	change(&figures.Stats)
}

// ReadStats returns the current figures.
func ReadStats() Stats {
	open, s := openPorts()
	for _, p := range open {
		s.add(p.Stats())
	}
	count(func(own *Stats) {
		s.RDMA, s.TCP, s.Fallbacks, s.Refusals = own.RDMA, own.TCP, own.Fallbacks, own.Refusals
	})
	return s
}

// Connections lists the RDMA connections that have not been closed, on all devices,
// the oldest first.
func Connections() []manager.Connection {
	open, _ := openPorts()
	list := []manager.Connection{} // which is no null in JSON
	for _, p := range open {
		list = append(list, p.Connections()...)
	}
	slices.SortStableFunc(list, func(a, b manager.Connection) int { return cmp.Compare(b.Age, a.Age) })
	return list
}

// openPorts also returns the sums of the other ports, so that each counts once.
func openPorts() ([]*port, Stats) {
	ports.mu.Lock()
	defer ports.mu.Unlock()
	return slices.Collect(maps.Keys(ports.open)), ports.closed
}
