package ud

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/purerdma/purerdma/uverbs"
)

const maxQPN = 1<<24 - 1

// Addr is the address of a UD endpoint, and a [net.Addr]. It is a comparable
// value. The zero Addr is not valid.
type Addr struct {
	gid       uverbs.GID
	qpn, qkey uint32
	lid       uint16
}

// NewAddr returns the address of the QP qpn, with the Q_Key qkey, on the port
// that has gid.
func NewAddr(gid uverbs.GID, qpn, qkey uint32) Addr { return Addr{gid: gid, qpn: qpn, qkey: qkey} }

// GID returns the GID of the endpoint's port.
func (a Addr) GID() uverbs.GID { return a.gid }

// QPN returns the number of the endpoint's queue pair.
func (a Addr) QPN() uint32 { return a.qpn }

// QKey returns the key that datagrams for the endpoint must carry.
func (a Addr) QKey() uint32 { return a.qkey }

// LID returns the InfiniBand LID of the endpoint's port, which is zero on RoCE.
func (a Addr) LID() uint16 { return a.lid }

// WithQPN returns a with another QP number.
func (a Addr) WithQPN(qpn uint32) Addr {
	a.qpn = qpn
	return a
}

// WithQKey returns a with another Q_Key.
func (a Addr) WithQKey(qkey uint32) Addr {
	a.qkey = qkey
	return a
}

// WithLID returns a with another LID.
func (a Addr) WithLID(lid uint16) Addr {
	a.lid = lid
	return a
}

// IsValid reports whether a has a QP number, and a GID or a LID.
func (a Addr) IsValid() bool {
	return a.qpn != 0 && a.qpn <= maxQPN && (a.gid != uverbs.GID{} || a.lid != 0)
}

// Network returns "rdma-ud".
func (Addr) Network() string { return network }

// String returns GID:QPN/Q_Key, as in "192.0.2.1:17/0x78654321" or
// "[fe80::1]:17/0x78654321". A LID follows as "@5".
func (a Addr) String() string {
	s := fmt.Sprintf("%s/%#x", net.JoinHostPort(a.gid.String(), strconv.FormatUint(uint64(a.qpn), 10)), a.qkey)
	if a.lid != 0 {
		s += "@" + strconv.Itoa(int(a.lid))
	}
	return s
}

// ParseAddr reads what [Addr.String] wrote.
func ParseAddr(s string) (Addr, error) {
	bad := func(part string) (Addr, error) {
		return Addr{}, fmt.Errorf("ud: address %q has no valid %s, as 192.0.2.1:17/0x78654321 has: %w", s, part, os.ErrInvalid)
	}
	rest, lidText, hasLID := strings.Cut(s, "@")
	rest, qkeyText, _ := strings.Cut(rest, "/")
	host, qpnText, err := net.SplitHostPort(rest)
	if err != nil {
		return bad("GID and QP number")
	}
	ip, err := netip.ParseAddr(host)
	if err != nil || ip.Zone() != "" {
		return bad("GID")
	}
	qpn, err := strconv.ParseUint(qpnText, 10, 24)
	if err != nil {
		return bad("QP number")
	}
	qkey, err := strconv.ParseUint(qkeyText, 0, 32)
	if err != nil {
		return bad("Q_Key")
	}
	var lid uint64
	if hasLID {
		if lid, err = strconv.ParseUint(lidText, 10, 16); err != nil {
			return bad("LID")
		}
	}
	return Addr{ip.As16(), uint32(qpn), uint32(qkey), uint16(lid)}, nil
}

// MarshalText returns the form of [Addr.String]. It never fails.
func (a Addr) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText is [ParseAddr].
func (a *Addr) UnmarshalText(text []byte) error {
	parsed, err := ParseAddr(string(text))
	if err == nil {
		*a = parsed
	}
	return err
}
