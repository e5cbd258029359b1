//go:build !linux

package sys

import (
	"math"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
)

// These stand in for the calls that only Linux has, and are described there. No
// device opens here, so most are never reached.

const ENODATA = EINVAL

func Close(int) error                                          { return ErrUnsupported }
func SetNonblock(int) error                                    { return ErrUnsupported }
func Ioctl(int, uint32, uint64, bool) Errno                    { return EOPNOTSUPP }
func WritePinned(int, uint64, int, bool) Errno                 { return EOPNOTSUPP }
func MapShared(int, uint64, int) ([]byte, error)               { return nil, ErrUnsupported }
func Unmap([]byte)                                             {}
func Yield()                                                   {}
func MemlockLimit() (uint64, bool)                             { return 0, false }
func ListNodes() map[string]uint64                             { return nil }
func NodeNumber(uint32, uint32) uint64                         { return 0 }
func FindNode(string, uint64) string                           { return "" }
func OpenNode(string, uint64) (int, error)                     { return -1, ErrUnsupported }
func AskRDMANetlink(int, NetlinkAttrs) ([]NetlinkAttrs, error) { return nil, ErrUnsupported }
func ParseNetlinkList([]byte) ([]NetlinkAttrs, error)          { return nil, ErrUnsupported }

func MapForDevice(int) ([]byte, error)              { return nil, ErrUnsupported }
func MapRegisters(int, uint64, int) ([]byte, error) { return nil, ErrUnsupported }

func PhysicalMemory() uint64 { return math.MaxUint64 }

type Epoll struct{}

func NewEpoll() (*Epoll, error)                      { return nil, ErrUnsupported }
func (*Epoll) Add(Socket, uint64, Interest) error    { return ErrUnsupported }
func (*Epoll) Change(Socket, uint64, Interest) error { return ErrUnsupported }
func (*Epoll) Wait(func(uint64)) error               { return ErrUnsupported }
func (*Epoll) Wake()                                 {}
func (*Epoll) Close()                                {}

func DialTCP(_ Origin, addr netip.AddrPort) (Socket, netip.AddrPort, error) {
	return NoSocket, addr, ErrUnsupported
}
func ListenTCP(addr netip.AddrPort, _ time.Duration) (Socket, netip.AddrPort, error) {
	return DialTCP(Origin{}, addr)
}
func (Socket) Accept() (Socket, netip.AddrPort, error) { return DialTCP(Origin{}, netip.AddrPort{}) }
func (Socket) LocalAddr() (netip.AddrPort, error)      { return netip.AddrPort{}, ErrUnsupported }
func (Socket) SetKeepAlive(time.Duration) error        { return ErrUnsupported }
func (Socket) SetNoDelay() error                       { return ErrUnsupported }
func (Socket) Send([]byte) error                       { return ErrUnsupported }
func (Socket) Read([]byte) (int, error)                { return 0, ErrUnsupported }
func (Socket) QuietFor() time.Duration                 { return 0 }
func (Socket) Shutdown()                               {}
func (Socket) Close()                                  {}

func InterfaceIndex(string) (int, error)                         { return 0, ErrUnsupported }
func InterfaceName(int) string                                   { return "" }
func InterfaceIsDown(int) bool                                   { return false }
func RouteSource(netip.Addr, netip.AddrPort) (netip.Addr, error) { return netip.Addr{}, ErrUnsupported }

func FindRoute(Origin, netip.Addr) (Route, bool, error) { return Route{}, false, ErrUnsupported }
func (Origin) Bind(uintptr) error                       { return nil }
func InterfaceMTU(int) int                              { return 0 }
func HasAddress(netip.Addr, int) bool                   { return false }

func NextHop(_, to netip.Addr, _ int) netip.Addr          { return to }
func NeighborIsSilent(netip.Addr, int) bool               { return false }
func WatchNeighbors(func(netip.Addr, bool)) (stop func()) { return func() {} }

const DestinationSize = 0

func ReportDestinations(string, string, syscall.RawConn) error { return ErrUnsupported }
func ReplyFrom([]byte) (netip.Addr, []byte)                    { return netip.Addr{}, nil }
func EmptySocket() (*os.File, error)                           { return nil, ErrUnsupported }
func SendOrLose(*net.UDPConn, []byte, []byte, netip.AddrPort)  {}
