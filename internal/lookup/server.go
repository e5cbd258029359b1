package lookup

import (
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/purerdma/purerdma/internal/sys"
)

// Server answers the queries that come to a UDP port. It keeps nothing of them.
type Server struct{ conn *net.UDPConn }

// Listen binds addr. A zero IP address means every address, and port 0 any free one.
func Listen(addr netip.AddrPort) (*Server, error) { return ListenOn("udp", addr) }

// ListenOn is Listen for "udp", "udp4" or "udp6".
func ListenOn(network string, addr netip.AddrPort) (*Server, error) {
	config := net.ListenConfig{Control: sys.ReportDestinations}
	conn, err := config.ListenPacket(context.Background(), network, net.UDPAddrFromAddrPort(addr).String())
	if err != nil {
		return nil, err
	}
	return &Server{conn.(*net.UDPConn)}, nil
}

// Addr returns the address that is bound.
func (s *Server) Addr() netip.AddrPort { return unmap(s.conn.LocalAddr().(*net.UDPAddr).AddrPort()) }

// Close frees the port, and makes Serve return.
func (s *Server) Close() error { return s.conn.Close() }

// Serve answers until Close. answer is given the address that the query came to,
// and the text of its error goes to the dialer as a [Refusal]. dropped is called
// for each datagram that is no query.
func (s *Server) Serve(answer func(q Question, local netip.Addr) (Answer, error), dropped func()) {
	b, control := make([]byte, QuerySize), make([]byte, sys.DestinationSize)
	for {
		n, controlSize, _, from, err := s.conn.ReadMsgUDPAddrPort(b, control)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		query, decodeErr := decode(b[:max(n, 0)])
		if err != nil || decodeErr != nil || query.kind != kindQuery {
			dropped()
			continue
		}
		// A dialer's socket takes an answer only from the address that it asked.
		local, source := sys.ReplyFrom(control[:controlSize])
		reply := message{kind: kindFound, nonce: query.nonce}
		if reply.Answer, err = answer(Question{query.Link, query.gids, from.Addr().Unmap()}, local); err != nil {
			reply = message{kind: kindRefused, nonce: query.nonce, reason: err.Error()}
		}
		sys.SendOrLose(s.conn, reply.encode(), source, from)
	}
}

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}
