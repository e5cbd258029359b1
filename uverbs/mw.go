package uverbs

import (
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// MWType is the type of a memory window.
type MWType uint8

const (
	// MWType1 serves every QP of its PD. It is bound again at will, and
	// unbound by a binding of length zero.
	MWType1 MWType = 1
	// MWType2 serves only the QP that bound it, and must be invalidated, from
	// either side, before it is bound again.
	MWType2 MWType = 2
)

// MW is a memory window: remote access to a part of an MR, which a work
// request ([OpBindMW]) opens without a system call of its own. A software device
// may enforce a window's key and access but not its bounds, and then the key
// opens the whole MR; docs/verbs.md says which does.
type MW struct {
	driver provider.MW // first, as provider.Sends needs
	obj    object
	rkey   uint32
}

// Bind is the operand of [OpBindMW].
type Bind struct {
	_  [0]func()
	MW *MW
	// MR must have AccessMWBind. It may be nil if Length is zero.
	MR             *MR
	Offset, Length int
	Access         Access
	// Key is the window's present key: [MW.RKey] at first, and then NewKey of
	// the last binding that succeeded.
	Key uint32
	// NewKey is the key that the peer is to use, usually NextKey(Key). It may
	// differ from Key only in its lowest byte.
	NewKey uint32
}

// NextKey returns the key that follows key for the same window.
func NextKey(key uint32) uint32 { return key&^0xff | (key+1)&0xff }

// NewMW makes an unbound memory window.
func (pd *PD) NewMW(kind MWType) (*MW, error) {
	mw := &MW{driver: provider.MW{Type: uint8(kind)}}
	err := pd.create(&mw.obj, mw, abi.ObjectMW, func() error {
		if err := checkRange("window type", int(kind), 1, 2); err != nil {
			return err
		}
		info, err := pd.obj.dev.conn.AllocMW(pd.obj.handle, uint8(kind))
		mw.obj.handle, mw.rkey = info.Handle, info.RKey
		return err
	})
	if err != nil {
		return nil, err
	}
	return mw, nil
}

// RKey returns the key that the window was made with.
func (mw *MW) RKey() uint32 { return mw.rkey }

// Close unbinds and frees the window.
func (mw *MW) Close() error { return mw.obj.Close() }

func (mw *MW) destroy() error { return mw.obj.destroyHandle() }
func (*MW) release()          {}
