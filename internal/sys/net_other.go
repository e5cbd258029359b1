//go:build !linux

package sys

import (
	"net/netip"
	"time"
)

// These stand in for tcp_linux.go, epoll_linux.go and link_linux.go.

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
