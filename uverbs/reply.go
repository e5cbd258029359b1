package uverbs

import (
	"fmt"

	"github.com/purerdma/purerdma/internal/verbs"
)

// ReplyPath returns the path back to the sender of a datagram, for [PD.NewAH]. c is
// the completion of a receive on a QP of port, and buf starts with that receive's
// first [GRHSize] bytes. The path leaves from the GID that the datagram came to,
// with its service level and traffic class, so one sent to a group has none.
func (d *Device) ReplyPath(port int, c *Completion, buf []byte) (Path, error) {
	const action = "find the path of a reply"
	if c == nil || c.Status != StatusSuccess || c.Op != CompletedRecv || len(buf) < GRHSize {
		return Path{}, failure(d.name, action, invalid("it needs a successful receive and its first %d bytes", GRHSize))
	}
	path := Path{Port: port, LID: c.SourceLID, ServiceLevel: c.ServiceLevel, PathBits: c.PathBits}
	if c.Flags&HasGRH == 0 {
		return path, nil
	}
	header, ok := verbs.ParseHeader((*[GRHSize]byte)(buf))
	if !ok {
		return Path{}, failure(d.name, action, invalid("the buffer starts with no network header"))
	}
	path.GID, path.FlowLabel, path.TrafficClass = header.Source, header.FlowLabel, header.TrafficClass
	entries, err := d.GIDs(port)
	if err != nil {
		return Path{}, err
	}
	for _, entry := range entries {
		if entry.GID == header.Destination && (entry.Type == GIDTypeRoCEv2) == header.OverUDP {
			path.GIDIndex = entry.Index
			return path, nil
		}
	}
	return Path{}, failure(d.name, action, fmt.Errorf("%w: the datagram came to %v, which port %d does not have",
		ErrNoGID, GID(header.Destination), port))
}
