package rc

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"os"
)

// Remote is a handle on a peer's memory. It is a comparable value, and has a
// binary and a text form for sending. The zero Remote allows nothing.
type Remote struct {
	addr   uint64
	length int
	key    uint32
	access Access
}

// RemoteSize is the length of a [Remote]'s binary form.
const RemoteSize = 24

const remoteVersion = 1

// NewRemote makes a handle from what a C peer sends: an address, an rkey and a
// length. access is checked before each operation; the peer's device decides.
func NewRemote(addr uint64, key uint32, length int, access Access) (Remote, error) {
	if err := access.check(); err != nil {
		return Remote{}, opError("remote handle", err)
	}
	if length < 0 || uint64(length) > math.MaxUint64-addr {
		return Remote{}, opError("remote handle", fmt.Errorf("%w: %d bytes at address %#x", ErrRange, length, addr))
	}
	return Remote{addr, length, key, access}, nil
}

// Addr returns the address of the first byte, for a C peer.
func (r Remote) Addr() uint64 { return r.addr }

// Key returns the rkey, for a C peer.
func (r Remote) Key() uint32 { return r.key }

// Len returns the length of the memory.
func (r Remote) Len() int { return r.length }

// Access returns what the handle allows.
func (r Remote) Access() Access { return r.access }

// Slice returns a handle on length bytes from offset on, or [ErrRange]. It has
// the same key, so it guards against mistakes and not against a hostile peer:
// to confine one, share just those bytes.
func (r Remote) Slice(offset, length int) (Remote, error) {
	if err := checkSlice(offset, length, r.length); err != nil {
		return Remote{}, opError("slice", err)
	}
	r.addr, r.length = r.addr+uint64(offset), length
	return r, nil
}

// allows refuses an operation for which the peer would fail the connection.
func (r Remote) allows(access Access, offset, length int) error {
	if r.access&access == 0 {
		return fmt.Errorf("the remote handle allows %v, not %v: %w", r.access, access, os.ErrPermission)
	}
	return checkSlice(offset, length, r.length)
}

// AppendBinary appends the handle's [RemoteSize] bytes to b. It never fails.
func (r Remote) AppendBinary(b []byte) ([]byte, error) {
	b = append(b, remoteVersion, byte(r.access), 0, 0)
	b = binary.BigEndian.AppendUint32(b, r.key)
	b = binary.BigEndian.AppendUint64(b, r.addr)
	return binary.BigEndian.AppendUint64(b, uint64(r.length)), nil
}

// MarshalBinary returns the handle's [RemoteSize] bytes. It never fails.
func (r Remote) MarshalBinary() ([]byte, error) { return r.AppendBinary(make([]byte, 0, RemoteSize)) }

// UnmarshalBinary reads what MarshalBinary wrote.
func (r *Remote) UnmarshalBinary(b []byte) error {
	if len(b) != RemoteSize {
		return opError("remote handle", fmt.Errorf("it has %d bytes, not %d: %w", len(b), RemoteSize, os.ErrInvalid))
	}
	if b[0] != remoteVersion {
		return opError("remote handle", fmt.Errorf("its version is %d, not %d: %w", b[0], remoteVersion, os.ErrInvalid))
	}
	if [RemoteSize]byte(b) == [RemoteSize]byte{remoteVersion} {
		*r = Remote{}
		return nil
	}
	be := binary.BigEndian
	parsed, err := NewRemote(be.Uint64(b[8:]), be.Uint32(b[4:]), int(be.Uint64(b[16:])), Access(b[1]))
	if err == nil {
		*r = parsed
	}
	return err
}

// MarshalText returns the binary form in hexadecimal. It never fails.
func (r Remote) MarshalText() ([]byte, error) {
	b, err := r.MarshalBinary()
	return hex.AppendEncode(nil, b), err
}

// UnmarshalText reads what MarshalText wrote.
func (r *Remote) UnmarshalText(text []byte) error {
	b, err := hex.AppendDecode(nil, text)
	if err != nil {
		return opError("remote handle", fmt.Errorf("%w: %w", err, os.ErrInvalid))
	}
	return r.UnmarshalBinary(b)
}
