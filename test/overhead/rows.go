package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/uverbs"
)

// These are as in testdata/libmlx5.c.
const depth, messageSize, batchSize = 32, 64, 16

// A loop does a row's work count times, which is a multiple of batchSize.
type loop func(count int) error

// A row is some work of ours, and the work of libmlx5 that it is held against.
type row struct {
	name, work, libmlx5 string
	// prepare makes a loop with QPs of its own.
	prepare func(*rig) (loop, error)
}

var rows = []row{
	{"send", "uverbs: send and poll", "send", onQP(sends(false))},
	{"inline", "uverbs: 64 inline bytes and poll", "inline", onQP(sends(true))},
	{"batch", "uverbs: a batch of 16 and its poll, each", "batch", onQP(batches)},
	{"receive", "uverbs: receive and poll", "receive", onQP(receives)},
	{"empty", "uverbs: an empty poll", "empty", onQP(emptyPolls)},
	{"rc", "rc: Send and Recv of 64 B", "message", messages},
	{"stream", "The stream: Write and Read of 64 B", "message", streamed},
}

// A rig is an open device. Nothing of it is closed, since an idle model flushes no queue.
type rig struct {
	dev  *uverbs.Device
	pd   *uverbs.PD
	path uverbs.Path // to its own port
}

func newRig() (*rig, error) {
	dev, err := uverbs.Open("", nil)
	if err != nil {
		return nil, err
	}
	port, portErr := dev.Port(1)
	pd, err := dev.NewPD()
	return &rig{dev, pd, uverbs.Path{LID: port.LID}}, errors.Join(portErr, err)
}

// A queuePair is in RTS, with a CQ of its own.
type queuePair struct {
	qp     *uverbs.QP
	cq     *uverbs.CQ
	sge    uverbs.SGE
	device *end
}

func onQP(work func(q queuePair, count int) error) func(*rig) (loop, error) {
	return func(r *rig) (loop, error) {
		mr, mrErr := r.pd.Register(make([]byte, messageSize), uverbs.AccessLocalWrite)
		cq, err := r.dev.NewCQ(2 * depth)
		if err = errors.Join(mrErr, err); err != nil {
			return nil, err
		}
		qp, err := r.pd.NewQP(&uverbs.QPConfig{
			Type: uverbs.RC, SendCQ: cq, RecvCQ: cq, Caps: uverbs.QPCaps{SendDepth: depth, RecvDepth: depth, Inline: messageSize},
		})
		if err != nil {
			return nil, err
		}
		attr := uverbs.QPAttr{Port: 1, Path: r.path, MTU: 1024, DestQPN: qp.Number()}
		for i, mask := range []uverbs.QPMask{
			uverbs.AttrPKeyIndex | uverbs.AttrPort | uverbs.AttrAccess,
			uverbs.AttrPath | uverbs.AttrMTU | uverbs.AttrDestQPN | uverbs.AttrRecvPSN | uverbs.AttrReadsIn | uverbs.AttrRNRTimer,
			uverbs.AttrSendPSN | uverbs.AttrReadsOut | uverbs.AttrTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries,
		} {
			attr.State = uverbs.StateInit + uverbs.QPState(i)
			err = errors.Join(err, qp.Modify(attr, mask|uverbs.AttrState))
		}
		ends, endsErr := takeEnds()
		if err = errors.Join(err, endsErr); err != nil {
			return nil, err
		}
		q := queuePair{qp, cq, uverbs.SGE{Addr: mr.Addr(), Length: messageSize, LKey: mr.LKey()}, ends[0]}
		return func(count int) error { return work(q, count) }, nil
	}
}

func wrongResult(n int, err error) error {
	return errors.Join(fmt.Errorf("a call has given %d, or a wrong completion", n), err)
}

func sends(inline bool) func(queuePair, int) error {
	return func(q queuePair, count int) error {
		var found [1]uverbs.Completion
		var message [messageSize]byte
		requests := []uverbs.SendRequest{{Flags: uverbs.SendSignaled, SGEs: []uverbs.SGE{q.sge}}}
		if inline {
			requests[0].SGEs, requests[0].Inline = nil, message[:]
		}
		for id := range uint64(count) {
			requests[0].ID = id
			if err := q.qp.PostSend(requests...); err != nil {
				return err
			}
			q.device.carry(nil)
			if n, err := q.cq.Poll(found[:]); n != 1 || found[0].Status != uverbs.StatusSuccess || found[0].ID != id {
				return wrongResult(n, err)
			}
		}
		return nil
	}
}

func batches(q queuePair, count int) error {
	var found [batchSize]uverbs.Completion
	var requests [batchSize]uverbs.SendRequest
	sges := []uverbs.SGE{q.sge}
	for i := range requests {
		requests[i] = uverbs.SendRequest{ID: uint64(i), Flags: uverbs.SendSignaled, SGEs: sges}
	}
	for range count / batchSize {
		if err := q.qp.PostSend(requests[:]...); err != nil {
			return err
		}
		q.device.carry(nil)
		if n, err := q.cq.Poll(found[:]); n != batchSize || found[batchSize-1].ID != batchSize-1 {
			return wrongResult(n, err)
		}
	}
	return nil
}

func receives(q queuePair, count int) error {
	var found [1]uverbs.Completion
	requests := []uverbs.RecvRequest{{SGEs: []uverbs.SGE{q.sge}}}
	for id := range uint64(count) {
		requests[0].ID = id
		if err := q.qp.PostRecv(requests...); err != nil {
			return err
		}
		q.device.arrive(kindRecv, messageSize, 0)
		if n, err := q.cq.Poll(found[:]); n != 1 || found[0].Status != uverbs.StatusSuccess || found[0].ID != id {
			return wrongResult(n, err)
		}
	}
	return nil
}

func emptyPolls(q queuePair, count int) error {
	var found [1]uverbs.Completion
	for range count {
		if n, err := q.cq.Poll(found[:]); n != 0 || err != nil {
			return wrongResult(n, err)
		}
	}
	return nil
}

// connect makes two endpoints with the default config, each the other's peer.
func (r *rig) connect(prepare func() (*rc.Prepared, error)) (a, b *rc.Endpoint, err error) {
	first, firstErr := prepare()
	second, err := prepare()
	if err = errors.Join(firstErr, err); err != nil {
		return nil, nil, err
	}
	peer := func(p *rc.Prepared) rc.Peer {
		return rc.Peer{Path: r.path, QPN: p.QPN(), MTU: p.MTU(), ReadDepth: p.ReadDepth()}
	}
	toFirst, toSecond := peer(first), peer(second)
	a, firstErr = first.Connect(toSecond)
	b, err = second.Connect(toFirst)
	return a, b, errors.Join(firstErr, err)
}

func messages(r *rig) (loop, error) {
	a, b, err := r.connect(func() (*rc.Prepared, error) { return rc.Prepare(r.pd, 1, nil) })
	if err != nil {
		return nil, err
	}
	// The first message of a length waits for its acknowledgement, so the model carries it.
	ctx, first := context.Background(), make([]byte, messageSize)
	sendErr := a.Send(ctx, first)
	_, recvErr := b.Recv(ctx, first)
	ends, err := takeEnds()
	if err = errors.Join(sendErr, recvErr, err); err != nil {
		return nil, err
	}
	from, to := ends[0], ends[1]
	return func(count int) error {
		var message [messageSize]byte
		for range count {
			if err := a.Send(ctx, message[:]); err != nil {
				return err
			}
			from.carry(to)
			if n, err := b.Recv(ctx, message[:]); n != messageSize {
				return wrongResult(n, err)
			}
		}
		return nil
	}, nil
}

func streamed(r *rig) (loop, error) {
	a, b, err := r.connect(func() (*rc.Prepared, error) { return rc.PrepareStream(r.pd, 1, nil) })
	if err != nil {
		return nil, err
	}
	var reader *rc.Conn
	served := make(chan error)
	go func() {
		var err error
		reader, err = rc.StreamServer(context.Background(), b)
		served <- err
	}()
	writer, err := rc.StreamClient(context.Background(), a)
	if err = errors.Join(err, <-served); err != nil {
		return nil, err
	}
	ends, err := takeEnds()
	if err != nil {
		return nil, err
	}
	from, to := ends[0], ends[1]
	return func(count int) error {
		var message [messageSize]byte
		for range count {
			if _, err := writer.Write(message[:]); err != nil {
				return err
			}
			from.carry(to)
			if n, err := reader.Read(message[:]); n != messageSize {
				return wrongResult(n, err)
			}
			to.carry(from) // the credits
		}
		return nil
	}, nil
}
