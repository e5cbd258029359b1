//go:build !linux

package sys

import (
	"net"
	"net/netip"
	"syscall"
)

// These stand in for udp_linux.go.

const DestinationSize = 0

func ReportDestinations(string, string, syscall.RawConn) error { return ErrUnsupported }
func ReplyFrom([]byte) (netip.Addr, []byte)                    { return netip.Addr{}, nil }
func SendOrLose(*net.UDPConn, []byte, []byte, netip.AddrPort)  {}
