package interop_test

import (
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	ibvMessageSize = 1000
	ibvUDQKey      = 0x11111111
)

// ibvAddress is a QP as the ibv_*_pingpong programs tell it over TCP.
type ibvAddress struct {
	qpn, psn uint32
	gid      uverbs.GID
}

func (a ibvAddress) encode() []byte {
	return fmt.Appendf(nil, "0000:%06x:%06x:%s\x00", a.qpn, a.psn, hex.EncodeToString(a.gid[:]))
}

func readIBVAddress(r io.Reader) (a ibvAddress, err error) {
	text := a.encode()
	if _, err := io.ReadFull(r, text); err != nil {
		return a, err
	}
	var gid []byte
	_, err = fmt.Sscanf(string(text), "0000:%x:%x:%x", &a.qpn, &a.psn, &gid)
	copy(a.gid[:], gid)
	return a, err
}

// ibvPeer is the Go end of a run of one of those programs.
type ibvPeer struct {
	t    *testing.T
	gid  uverbs.GIDEntry
	pd   *uverbs.PD
	cq   *uverbs.CQ
	srq  *uverbs.SRQ // nil unless there are several QPs
	qps  []*uverbs.QP
	psn  uint32
	mr   *uverbs.MR // a send buffer, and then a receive buffer
	ah   *uverbs.AH // nil unless the QP is UD
	far  []ibvAddress
	skip int // the bytes before a received message

	sends    int      // not completed yet
	arrivals []uint32 // the QP of each receive that has not been taken
}

// own closes the object when the test ends, unless making it failed.
func (p *ibvPeer) own(object io.Closer, err error) {
	p.t.Helper()
	require.NoError(p.t, err)
	p.t.Cleanup(func() { require.NoError(p.t, object.Close()) })
}

func newIBVPeer(t *testing.T, link device.Link, kind uverbs.QPType, qps int) *ibvPeer {
	p := &ibvPeer{t: t, psn: rand.Uint32N(1 << 24)}
	dev, err := uverbs.Open(link.Name, nil)
	p.own(dev, err)
	gids, err := dev.GIDs(1)
	require.NoError(p.t, err)
	for _, entry := range gids {
		if entry.GID.Addr() == link.Addr {
			p.gid = entry
		}
	}
	p.pd, err = dev.NewPD()
	p.own(p.pd, err)
	p.cq, err = dev.NewCQ(255)
	p.own(p.cq, err)
	if kind == uverbs.UD {
		p.skip = uverbs.GRHSize
	}
	p.mr, err = p.pd.Register(make([]byte, 2*ibvMessageSize+p.skip), uverbs.AccessLocalWrite)
	p.own(p.mr, err)
	if qps > 1 {
		p.srq, err = p.pd.NewSRQ(nil)
		p.own(p.srq, err)
	}
	for range qps {
		qp, err := p.pd.NewQP(&uverbs.QPConfig{Type: kind, SendCQ: p.cq, RecvCQ: p.cq, SRQ: p.srq, SignalAll: true})
		p.own(qp, err)
		guard := uverbs.AttrAccess
		if kind == uverbs.UD {
			guard = uverbs.AttrQKey
		}
		require.NoError(p.t, qp.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1, QKey: ibvUDQKey},
			uverbs.AttrState|uverbs.AttrPort|uverbs.AttrPKeyIndex|guard))
		p.qps = append(p.qps, qp)
		p.postReceive()
	}
	return p
}

// exchange swaps addresses and connects the QPs.
func (p *ibvPeer) exchange(conn net.Conn, server bool) {
	slots := len(p.qps)
	if p.srq != nil {
		slots = 256 // ibv_srq_pingpong sends its whole table
	}
	var ours []byte
	for i := range slots {
		ours = append(ours, ibvAddress{p.qps[i%len(p.qps)].Number(), p.psn, p.gid.GID}.encode()...)
	}
	write := func(b []byte) {
		_, err := conn.Write(b)
		require.NoError(p.t, err)
	}
	if !server {
		write(ours)
	}
	for range slots {
		far, err := readIBVAddress(conn)
		require.NoError(p.t, err)
		p.far = append(p.far, far)
	}
	for i, qp := range p.qps {
		p.connect(qp, p.far[i])
	}
	if !server {
		write([]byte("done\x00"))
		return
	}
	write(ours)
	_, err := io.ReadFull(conn, make([]byte, len("done\x00")))
	require.NoError(p.t, err)
}

func (p *ibvPeer) connect(qp *uverbs.QP, far ibvAddress) {
	attr := uverbs.QPAttr{
		Path: uverbs.Path{GID: far.gid, GIDIndex: p.gid.Index}, MTU: 1024, DestQPN: far.qpn, RecvPSN: far.psn, SendPSN: p.psn,
		ReadsIn: 1, ReadsOut: 1, RNRTimer: 12, Timeout: 18, Retries: 6, RNRRetries: 7,
	}
	toRTR, toRTS := uverbs.AttrState, uverbs.AttrState|uverbs.AttrSendPSN
	if qp.Type() == uverbs.UD {
		var err error
		p.ah, err = p.pd.NewAH(attr.Path)
		p.own(p.ah, err)
	} else {
		toRTR |= uverbs.AttrPath | uverbs.AttrMTU | uverbs.AttrDestQPN | uverbs.AttrRecvPSN | uverbs.AttrReadsIn | uverbs.AttrRNRTimer
		toRTS |= uverbs.AttrReadsOut | uverbs.AttrTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries
	}
	attr.State = uverbs.StateRTR
	require.NoError(p.t, qp.Modify(attr, toRTR))
	attr.State = uverbs.StateRTS
	require.NoError(p.t, qp.Modify(attr, toRTS))
}

func (p *ibvPeer) sges(offset, length int) []uverbs.SGE {
	sge, err := p.mr.SGE(offset, length)
	require.NoError(p.t, err)
	return []uverbs.SGE{sge}
}

func (p *ibvPeer) postReceive() {
	post := p.qps[0].PostRecv
	if p.srq != nil {
		post = p.srq.PostRecv
	}
	require.NoError(p.t, post(uverbs.RecvRequest{SGEs: p.sges(ibvMessageSize, p.skip+ibvMessageSize)}))
}

func (p *ibvPeer) complete(ctx context.Context) {
	var c [1]uverbs.Completion
	_, err := p.cq.Wait(ctx, uverbs.WaitAuto, c[:])
	require.NoError(p.t, err)
	switch {
	case c[0].Status != uverbs.StatusSuccess:
		p.t.Fatal(c[0].Status)
	case c[0].Op == uverbs.CompletedSend:
		p.sends--
	case c[0].Length != p.skip+ibvMessageSize:
		p.t.Fatalf("received %d bytes", c[0].Length)
	default:
		p.arrivals = append(p.arrivals, c[0].QPN)
		p.postReceive()
	}
}

// send returns once the message has left by the QP with that index.
func (p *ibvPeer) send(ctx context.Context, index int, message []byte) {
	copy(p.mr.Bytes(), message)
	require.NoError(p.t, p.qps[index].PostSend(uverbs.SendRequest{SGEs: p.sges(0, len(message)), AH: p.ah, QPN: p.far[index].qpn, QKey: ibvUDQKey}))
	for p.sends++; p.sends > 0; {
		p.complete(ctx)
	}
}

// receive waits for n messages, and returns the last and its QP number.
func (p *ibvPeer) receive(ctx context.Context, n int) ([]byte, uint32) {
	for len(p.arrivals) < n {
		p.complete(ctx)
	}
	qpn := p.arrivals[n-1]
	p.arrivals = p.arrivals[n:]
	return p.mr.Bytes()[ibvMessageSize+p.skip:], qpn
}
