//go:build !linux

package sys

import (
	"net"
	"net/netip"
	"os"
	"syscall"
)

// These stand in for udp_linux.go.

const DestinationSize = 0

func ReportDestinations(string, string, syscall.RawConn) error { return ErrUnsupported }
func ReplyFrom([]byte) (netip.Addr, []byte)                    { return netip.Addr{}, nil }
func EmptySocket() (*os.File, error)                           { return nil, ErrUnsupported }
func SendOrLose(*net.UDPConn, []byte, []byte, netip.AddrPort)  {}
