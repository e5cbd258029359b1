package lifetime

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// farEnd is the peer of every subject. It is on an adapter that stays open.
type farEnd struct {
	echoHost
	side   cmtest.Side
	memory rc.Remote
}

func newFarEnd(t *testing.T, m cmtest.Manager) farEnd {
	h := newEchoHost(t, m)
	grant, err := rc.Share(h.PD(), make([]byte, 4096), rc.RemoteRead|rc.RemoteWrite|rc.RemoteAtomic)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, grant.Revoke()) })
	return farEnd{h, cmtest.NewSide(t, h), grant.Remote()}
}

var subjects = []struct {
	name  string
	build func(testing.TB, *cmtest.Host, farEnd) subject
	// leftOnPD tells that it has things that the adapter does not own.
	leftOnPD bool
}{
	{"Adapter", adapterSubject, false},
	{"Adapter,prepared", preparingAdapterSubject, true},
	{"Listener", listenerSubject, false},
	{"StreamListener", streamListenerSubject, false},
	{"Request,RC", requestSubject(cmtest.RC), true},
	{"Request,UD", requestSubject(cmtest.UD), false},
	{"rc.Prepared", preparedSubject, true},
	{"rc.Endpoint", endpointSubject, false},
	{"rc.Endpoint,UserReceives", userReceivesSubject, false},
	{"rc.Endpoint,Group", memberSubject, true},
	{"rc.Group", groupSubject, true},
	{"rc.Region", regionSubject, false},
	{"rc.Grant", grantSubject, false},
	{"rc.Conn", connSubject, false},
	{"ud.Endpoint", datagramSubject, false},
	{"ud.PacketConn", packetConnSubject, false},
}

// An echo that nobody reads any more stops receiving, and Close need not wait for it.
const shortLinger = 10 * time.Millisecond

var errDisrupted = errors.New("disrupted by the test")

func adapterSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	ctx, side, anyPort := cmtest.Context(t), cmtest.NewSide(t, h), cmtest.AnyPort(h.Link.Addr)
	call := func(transport cmtest.Transport) func() error {
		return func() error { return discard(side.Call(ctx, transport, far.addresses()[transport], nil)) }
	}
	return subject{object: reflect.ValueOf(h.Adapter), calls: calls{
		"Listen":       func() error { return discard(h.Listen(anyPort)) },
		"ListenStream": func() error { return discard(h.ListenStream(anyPort, nil)) },
		"NewUD":        func() error { return discard(h.NewUD(nil)) },
		"Dial":         call(cmtest.RC), "DialUD": call(cmtest.UD), "DialStream": call(cmtest.Stream),
	}}
}

func preparingAdapterSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	ctx := cmtest.Context(t)
	return subject{object: reflect.ValueOf(h.Adapter), calls: calls{"DialPrepared": func() error {
		p, err := rc.Prepare(h.PD(), h.Port(), &rc.Config{ProbeTimeout: cmtest.Patience})
		if err != nil {
			return err
		}
		return discard(h.DialPrepared(ctx, p, far.Address, nil))
	}}}
}

// pester dials from the far end, again and again, until the subject's end.
func (far farEnd) pester(t testing.TB, transport cmtest.Transport, address string) {
	ctx, cancel := context.WithCancel(t.Context())
	stopped := cmtest.Go(func() (int, error) {
		return 0, untilFailureOr(ctx.Done(), func() error {
			_ = discard(far.side.Call(ctx, transport, address, nil))
			return nil
		})
	})
	t.Cleanup(func() {
		cancel()
		_, _ = stopped()
	})
}

func listenerSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	ctx := cmtest.Context(t)
	far.pester(t, cmtest.UD, h.Address)
	return subject{object: reflect.ValueOf(h.Listener), close: h.Listener.Close, calls: calls{"Next": func() error {
		req, err := h.Listener.Next(ctx)
		if err == nil {
			_ = req.Reject(nil)
		}
		return err
	}}}
}

func streamListenerSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	l, err := h.ListenStream(cmtest.AnyPort(h.Link.Addr), nil)
	require.NoError(t, err)
	far.pester(t, cmtest.Stream, l.Addr().String())
	require.NoError(t, discard(l.Accept()))
	return subject{object: reflect.ValueOf(&l).Elem(), close: l.Close, calls: calls{"Accept": func() error { return discard(l.Accept()) }}}
}

// A request takes one answer, so these race each other as well as Close.
func requestSubject(transport cmtest.Transport) func(testing.TB, *cmtest.Host, farEnd) subject {
	return func(t testing.TB, h *cmtest.Host, far farEnd) subject {
		ctx, side := cmtest.Context(t), cmtest.NewSide(t, h)
		l, err := h.Listen(cmtest.AnyPort(h.Link.Addr))
		require.NoError(t, err)
		far.pester(t, transport, l.Addr().String())
		req, err := l.Next(ctx)
		require.NoError(t, err)
		s := subject{object: reflect.ValueOf(req), disruptive: calls{"Reject": func() error { return req.Reject(nil) }}}
		answer := func() error { return discard(side.Answer(ctx, req)) }
		if s.calls = (calls{"AcceptUD": answer}); transport == cmtest.RC {
			s.calls = calls{"Accept": answer, "AcceptPrepared": func() error {
				p, err := rc.Prepare(h.PD(), h.Port(), nil)
				if err != nil {
					return err
				}
				return discard(req.AcceptPrepared(ctx, p, nil))
			}}
		}
		return s
	}
}

func preparedSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	p, err := rc.Prepare(h.PD(), h.Port(), nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Close()) })
	itself := rc.Peer{Path: far.dial(t, h, rc.Config{}).Info().Path, QPN: p.QPN(), MTU: p.MTU()}
	return subject{object: reflect.ValueOf(p), close: p.Close, calls: calls{
		"Connect": func() error { return discard(p.Connect(itself)) },
	}}
}

func (far farEnd) dial(t testing.TB, h *cmtest.Host, cfg rc.Config) *rc.Endpoint {
	cfg.Linger, cfg.ProbeTimeout = shortLinger, cmtest.Patience
	ep, err := h.Dial(cmtest.Context(t), far.Address, nil, &cfg)
	require.NoError(t, err)
	return ep
}

func register(t testing.TB, ep *rc.Endpoint) *rc.Region {
	region, err := ep.Register(make([]byte, 1024))
	require.NoError(t, err)
	return region
}

func endpointSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	return endpointCalls(t, far.dial(t, h, rc.Config{PrivatePD: true}), far)
}

func newGroup(t testing.TB, h *cmtest.Host) *rc.Group {
	g, err := rc.NewGroup(h.PD(), &rc.GroupConfig{RecvBuffers: 16, SendBuffers: 4, MaxMembers: 64, SendDepth: 16})
	require.NoError(t, err)
	t.Cleanup(func() { _ = g.Close() })
	return g
}

func memberSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	return endpointCalls(t, far.dial(t, h, rc.Config{Group: newGroup(t, h)}), far)
}

func groupSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	ctx, g, events := cmtest.Context(t), newGroup(t, h), make([]rc.Event, 4)
	ep := far.dial(t, h, rc.Config{Group: g})
	return subject{object: reflect.ValueOf(g), close: g.Close, calls: calls{
		"Wait":            func() error { return second(g.Wait(ctx, events)) },
		"a member's Send": func() error { return ep.Send(ctx, make([]byte, 1024)) },
	}}
}

func endpointCalls(t testing.TB, ep *rc.Endpoint, far farEnd) subject {
	ctx, region := cmtest.Context(t), register(t, ep)
	buf, remote, message := region.Buffer(), far.memory, make([]byte, 1024)
	postAndWait := func() error {
		ticket, err := ep.Post(ctx, rc.WriteOp(buf, remote, 0), rc.ReadOp(buf, remote, 0))
		if err != nil {
			return err
		}
		return ep.Wait(ctx, ticket)
	}
	return subject{object: reflect.ValueOf(ep), close: ep.Close, calls: calls{
		"Send":        func() error { return ep.Send(ctx, message) },
		"SendImm":     func() error { return ep.SendImm(ctx, message[:8], 1) },
		"SendFrom":    func() error { return ep.SendFrom(ctx, buf) },
		"Recv":        func() error { return second(ep.Recv(ctx, make([]byte, 1024))) },
		"RecvMessage": func() error { return second(ep.RecvMessage(ctx, make([]byte, 1024))) },
		"Read":        func() error { return ep.Read(ctx, buf, remote, 0) },
		"Write":       func() error { return ep.Write(ctx, buf, remote, 0) },
		"WriteImm":    func() error { return ep.WriteImm(ctx, buf, remote, 0, 1) },
		"FetchAdd":    func() error { return second(ep.FetchAdd(ctx, remote, 0, 1)) },
		"CompareSwap": func() error { return second(ep.CompareSwap(ctx, remote, 0, 1, 2)) },
		"Post":        postAndWait, "Wait": postAndWait,
		"Flush":       func() error { return ep.Flush(ctx) },
		"Probe":       func() error { return ep.Probe(ctx) },
		"Register":    func() error { return discard(ep.Register(make([]byte, 8))) },
		"Share":       func() error { return second(ep.Share(make([]byte, 8), rc.RemoteRead)) },
		"ShareRegion": func() error { return second(ep.ShareRegion(ctx, region, rc.RemoteRead)) },
		"TrySend":     func() error { return second(ep.TrySend(message)) },
		"TryPost": func() error {
			_, _, err := ep.TryPost(rc.WriteOp(buf, remote, 0))
			return err
		},
		"Err": func() error { return endErr(ep) },
	}, disruptive: calls{
		"Abort":          cannotFail(func() { ep.Abort(errDisrupted) }),
		"NotifyPeerGone": cannotFail(func() { ep.NotifyPeerGone(errDisrupted) }),
	}}
}

// endErr allows for a disruption: Err keeps the first cause after Close.
func endErr(ep *rc.Endpoint) error {
	err := ep.Err()
	if errors.Is(err, errDisrupted) {
		return errNone
	}
	return err
}

func userReceivesSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	ctx, ep := cmtest.Context(t), far.dial(t, h, rc.Config{UserReceives: true})
	buf := register(t, ep).Buffer()
	return subject{object: reflect.ValueOf(ep), close: ep.Close, calls: calls{
		"Send": func() error { return ep.Send(ctx, nil) },
		"Err":  func() error { return endErr(ep) },
		"PostRecv": func() error {
			if err := ep.PostRecv(buf); !errors.Is(err, uverbs.ErrQueueFull) {
				return err
			}
			return nil
		},
		"NextRecv": func() error {
			_, _, err := ep.NextRecv(ctx)
			return err
		},
	}, disruptive: calls{"RecvInto": func() error { return second(ep.RecvInto(ctx, buf)) }}}
}

func regionSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	ctx, ep := cmtest.Context(t), far.dial(t, h, rc.Config{})
	region := register(t, ep)
	return subject{
		object: reflect.ValueOf(region), close: region.Close,
		calls:      calls{"Slice": cannotFail(func() { _, _ = region.Slice(0, 8) })},
		disruptive: calls{"a read into it": func() error { return ep.Read(ctx, region.Buffer(), far.memory, 0) }},
	}
}

func grantSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	grant, err := far.dial(t, h, rc.Config{PrivatePD: true}).Share(make([]byte, 8), rc.RemoteWrite)
	require.NoError(t, err)
	return subject{object: reflect.ValueOf(grant), close: grant.Revoke}
}

func deadlineCalls(c interface {
	SetDeadline(time.Time) error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
}, others calls,
) calls {
	later := time.Now().Add(cmtest.Patience)
	others["SetDeadline"] = func() error { return c.SetDeadline(later) }
	others["SetReadDeadline"] = func() error { return c.SetReadDeadline(later) }
	others["SetWriteDeadline"] = func() error { return c.SetWriteDeadline(later) }
	return others
}

func connSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	dialed, err := h.DialStream(cmtest.Context(t), far.streams, &rc.StreamConfig{Linger: shortLinger, ProbeTimeout: cmtest.Patience})
	require.NoError(t, err)
	conn := dialed.(*rc.Conn)
	return subject{object: reflect.ValueOf(conn), close: conn.Close, calls: deadlineCalls(conn, calls{
		"Read":     func() error { return second(conn.Read(make([]byte, 512))) },
		"Write":    func() error { return second(conn.Write(make([]byte, 2048))) },
		"ReadFrom": func() error { return second(conn.ReadFrom(strings.NewReader("some bytes"))) },
		"WriteTo":  func() error { return second(conn.WriteTo(io.Discard)) },
		"CheckIdle": func() error {
			// The far end echoes what Write sends, so an open stream may hold unread bytes.
			if err := conn.CheckIdle(); err != nil && !strings.Contains(err.Error(), "nobody has read") {
				return err
			}
			return nil
		},
	}), disruptive: calls{"CloseWrite": conn.CloseWrite}}
}

func (far farEnd) meet(t testing.TB, h *cmtest.Host) (*ud.Endpoint, ud.Addr) {
	u := cmtest.NewSide(t, h).Datagrams
	peer, err := h.DialUD(cmtest.Context(t), u, far.Address, nil)
	require.NoError(t, err)
	return u, peer.Addr
}

func datagramSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	ctx := cmtest.Context(t)
	// Adopt takes a record of any poller, but that must outlive the endpoint.
	poller, err := cr.NewPoller(nil)
	require.NoError(t, err)
	u, to := far.meet(t, h)
	t.Cleanup(func() { require.NoError(t, errors.Join(u.Close(), poller.Close())) })
	source := far.dial(t, h, rc.Config{}).Info().Path.GIDIndex
	return subject{object: reflect.ValueOf(u), close: u.Close, calls: calls{
		"SendTo":    func() error { return u.SendTo(ctx, make([]byte, 512), to) },
		"SendToImm": func() error { return u.SendToImm(ctx, nil, u.LocalAddr(), 1) },
		"RecvFrom": func() error {
			_, _, err := u.RecvFrom(ctx, make([]byte, 512))
			return err
		},
		"RecvMessage": func() error { return second(u.RecvMessage(ctx, make([]byte, 512))) },
		"Forget":      cannotFail(func() { u.Forget(to) }),
		"AttachMulticast": func() error {
			detach, err := u.AttachMulticast(ud.NewAddr(netip.MustParseAddr("ff0e::71:2").As16(), 0, 0))
			if err != nil {
				return err
			}
			return detach()
		},
		"Adopt": func() error {
			record, err := poller.NewRecord()
			if err == nil {
				if _, err = u.Adopt(record, ud.Peer{Addr: to}, uverbs.Path{GIDIndex: source}, nil); err != nil {
					record.Destroy()
				}
			}
			return err
		},
	}, disruptive: calls{"Abort": cannotFail(func() { u.Abort(errDisrupted) })}}
}

func packetConnSubject(t testing.TB, h *cmtest.Host, far farEnd) subject {
	u, to := far.meet(t, h)
	var conn net.PacketConn = u.PacketConn()
	return subject{object: reflect.ValueOf(conn), close: conn.Close, calls: deadlineCalls(conn, calls{
		"WriteTo": func() error { return second(conn.WriteTo(nil, to)) },
		"ReadFrom": func() error {
			_, _, err := conn.ReadFrom(nil)
			return err
		},
	})}
}
