package uverbs

import (
	"errors"
	"fmt"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
)

const defaultHopLimit = 64

// Path is the way from a local port to a remote one.
type Path struct {
	_ [0]func()
	// Port is the local port; zero means 1.
	Port int
	// GID is the remote port's. RoCE needs it. On InfiniBand the zero GID
	// routes by LID alone.
	GID GID
	// GIDIndex is the local GID that packets come from.
	GIDIndex int
	// LID is the remote port's, on InfiniBand.
	LID uint16
	// HopLimit is the IP hop limit; zero means 64. For a unicast GID on RoCE the
	// kernel takes the route's in its place.
	HopLimit uint8
	// TrafficClass is the IP traffic class: DSCP and ECN.
	TrafficClass uint8
	FlowLabel    uint32
	ServiceLevel uint8
	// PathBits are the low bits of the local LID, on a port whose LMC is not zero.
	PathBits uint8
	// StaticRate limits the rate of sending, as enum ibv_rate; zero means the port's.
	StaticRate uint8
}

func (d *Device) encodePath(p *Path) (abi.QPDest, error) {
	dest := abi.QPDest{
		DGID: p.GID, FlowLabel: p.FlowLabel, DLID: p.LID, SGIDIndex: uint8(p.GIDIndex), HopLimit: p.HopLimit,
		TrafficClass: p.TrafficClass, SL: p.ServiceLevel, Port: uint8(max(p.Port, 1)),
		SrcPathBits: p.PathBits, StaticRate: p.StaticRate,
	}
	if p.GID != (GID{}) {
		dest.IsGlobal = 1
	} else if p.LID == 0 {
		return dest, invalid("the path has neither a GID nor a LID")
	}
	if dest.HopLimit == 0 {
		dest.HopLimit = defaultHopLimit
	}
	return dest, errors.Join(checkRange("port", p.Port, 0, d.attr.Ports), checkRange("GID index", p.GIDIndex, 0, 255))
}

func decodePath(d abi.QPDest) Path {
	return Path{
		Port: int(d.Port), GID: d.DGID, GIDIndex: int(d.SGIDIndex), LID: d.DLID, HopLimit: d.HopLimit,
		TrafficClass: d.TrafficClass, FlowLabel: d.FlowLabel, ServiceLevel: d.SL,
		PathBits: d.SrcPathBits, StaticRate: d.StaticRate,
	}
}

// explainPath names both ends of a path that the kernel could not resolve.
// It takes Device.gate, so the caller must hold no lock.
func (d *Device) explainPath(p *Path, err error) error {
	var errno sys.Errno
	if !errors.As(err, &errno) || errno == sys.EAGAIN || errno == sys.EACCES {
		return err
	}
	port := max(p.Port, 1)
	if attr, portErr := d.Port(port); portErr == nil && attr.State != PortActive {
		return fmt.Errorf("%w: %w (port %d of %s is %v)", err, ErrPortDown, port, d.name, attr.State)
	}
	local, gidErr := d.GID(port, p.GIDIndex)
	switch {
	case errors.Is(gidErr, ErrNoGID):
		return fmt.Errorf("%w: %w at index %d, to reach GID %v from", err, ErrNoGID, p.GIDIndex, p.GID)
	case gidErr != nil:
		return err
	}
	var cause string
	switch {
	case local.GID.Addr().Is4() != p.GID.Addr().Is4():
		cause = ": one is IPv4 and the other IPv6"
	case errno == sys.ETIMEDOUT:
		cause = ": the neighbour does not answer"
	}
	return fmt.Errorf("%w (from GID %v, index %d, to GID %v%s)", err, local.GID, p.GIDIndex, p.GID, cause)
}

type ahRef = verbs.AHRef

// AH is an address handle: a resolved [Path] for datagrams.
type AH struct {
	ahRef // first, as provider.Sends needs
	obj   object
	pd    *PD
}

// NewAH resolves a path. It takes about a second to fail when the neighbour
// does not answer.
func (pd *PD) NewAH(path Path) (*AH, error) {
	d := pd.obj.dev
	to, err := d.encodePath(&path)
	if err != nil {
		return nil, failure(d.name, "create AH", err)
	}
	ah := &AH{pd: pd}
	err = pd.create(&ah.obj, ah, abi.ObjectAH, func() (err error) {
		*verbs.AHOf(&ah.ahRef), err = d.provider.NewAH(pd.obj.handle, abi.AHAttr{
			DGID: to.DGID, FlowLabel: to.FlowLabel, SGIDIndex: to.SGIDIndex, HopLimit: to.HopLimit,
			TrafficClass: to.TrafficClass, DLID: to.DLID, SL: to.SL, IsGlobal: to.IsGlobal, Port: to.Port,
			SrcPathBits: to.SrcPathBits, StaticRate: to.StaticRate,
		})
		ah.obj.handle = verbs.AHOf(&ah.ahRef).Handle
		return err
	})
	if err != nil {
		return nil, d.explainPath(&path, err)
	}
	return ah, nil
}

// Close frees the AH. A send that names it and has not completed yet may fail,
// and take its QP to the error state.
func (ah *AH) Close() error { return ah.obj.Close() }

func (ah *AH) destroy() error {
	if !verbs.AHOf(&ah.ahRef).InKernel {
		return nil
	}
	return ah.obj.destroyHandle()
}

func (*AH) release() {}
