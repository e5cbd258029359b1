package ud

import (
	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/uverbs"
)

// Host is what a connection manager lends an endpoint. PD, Port, Poller, SourceGID
// and QKey must be set, and must outlive the endpoint.
type Host struct {
	_    [0]func()
	PD   *uverbs.PD
	Port int
	// Poller keeps and reaps the peers' records.
	Poller *cr.Poller
	// SourceGID returns the index of the local GID to reach a remote one from.
	// It is called concurrently.
	SourceGID func(remote uverbs.GID) (index int, err error)
	// PathMTU, if set, returns the MTU from the local GID at index to a remote one.
	// It is called concurrently, when an AH is made.
	PathMTU func(remote uverbs.GID, index int) uverbs.MTU
	// QKey is the default of [Config.QKey].
	QKey uint32
	// PKeyIndex, if set, returns the partition's place in the port's P_Key table. It is
	// called again when the table changes, and an error then fails the endpoint.
	PKeyIndex func() (uint16, error)
	// ServiceLevel, if not zero, replaces that of every path.
	ServiceLevel uint8
	// OnDrop, if set, is called for each datagram that [Stats.Dropped] counts.
	// It must not call the endpoint.
	OnDrop func()
	// OnClose, if set, is called once, when Close has freed all else.
	OnClose func()
}
