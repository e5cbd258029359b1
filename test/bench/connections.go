package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"log"
	"math"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
)

const messageSize = 64

// A request has as much private data as dtestcm's. Its first byte says what the
// server does with the connection.
type purpose byte

const (
	hold purpose = iota
	echo
)

func (p purpose) privateData() []byte { return bytes.Repeat([]byte{byte(p)}, 48) }

// The ways to make the endpoints of a run.
const (
	setupDefault = "default"
	// setupSmall has the queues of dtestcm and of `scm-pingpong --connections`.
	setupSmall = "small"
	// setupPrepared is as dtestcm works: those queues, made beforehand, and no probe.
	setupPrepared = "prepared"
)

func (a *actor) config() *rc.Config {
	switch a.setup {
	case setupDefault:
		return nil
	case setupSmall:
		return &rc.Config{MaxMessage: messageSize, SendDepth: 1, RecvDepth: 1}
	case setupPrepared:
		return &rc.Config{MaxMessage: messageSize, SendDepth: 1, RecvDepth: 1, ProbeTimeout: -1}
	}
	// With the default MaxMessage, 10,000 connections would pin 800 MB at each end.
	return &rc.Config{MaxMessage: messageSize}
}

// prepareAll returns nil unless the endpoints are to be made beforehand.
func (a *actor) prepareAll() ([]*rc.Prepared, error) {
	if a.setup != setupPrepared {
		return nil, nil
	}
	// The collection that their making calls for is no part of the timed span either.
	defer runtime.GC()
	prepared := make([]*rc.Prepared, a.n)
	return prepared, each(a.n, 2, func(i int) (err error) {
		prepared[i], err = rc.Prepare(a.adapter.PD(), a.adapter.Port(), a.config())
		return err
	})
}

// serve accepts every request, and replies with its private data.
func (a *actor) serve(ctx context.Context) (figures, error) {
	prepared, err := a.prepareAll()
	if err != nil {
		return nil, err
	}
	l, err := a.adapter.Listen(a.address)
	if err != nil {
		return nil, err
	}
	var taken atomic.Int64
	answer := func(req cmtest.Request) {
		var ep *rc.Endpoint
		var err error
		data := req.PrivateData()
		if i := int(taken.Add(1)) - 1; i < len(prepared) {
			ep, err = req.AcceptPrepared(ctx, prepared[i], data)
		} else {
			ep, err = req.Accept(ctx, data, a.config())
		}
		if err != nil {
			log.Print(err) // the client judges the run
		} else if bytes.HasPrefix(data, []byte{byte(echo)}) {
			go echoAll(ctx, ep)
		}
	}
	return nil, untilDismissed(l.Addr(), func() error {
		return each(math.MaxInt, a.depth, func(int) error {
			req, err := l.Next(ctx)
			if err == nil {
				answer(req)
			}
			return err
		})
	})
}

func echoAll(ctx context.Context, ep *rc.Endpoint) {
	defer ep.Close()
	buf := make([]byte, messageSize)
	for {
		if n, err := ep.Recv(ctx, buf); err != nil || ep.Send(ctx, buf[:n]) != nil {
			return
		}
	}
}

// dialAll times connections that stay open.
func (a *actor) dialAll(ctx context.Context) (figures, error) {
	prepared, err := a.prepareAll()
	if err != nil {
		return nil, err
	}
	data, start := hold.privateData(), time.Now()
	err = inBursts(a.n, a.depth, func(i int) (err error) {
		var ep *rc.Endpoint
		if prepared != nil {
			ep, err = a.adapter.DialPrepared(ctx, prepared[i], a.address, data)
		} else {
			ep, err = a.adapter.Dial(ctx, a.address, data, a.config())
		}
		if err == nil && !bytes.HasPrefix(ep.PrivateData(), data) {
			return errors.New("the reply has the wrong private data")
		}
		return err
	})
	return figures{keyRate: float64(a.n) / time.Since(start).Seconds()}, err
}

func (a *actor) dial(ctx context.Context, p purpose) (*rc.Endpoint, error) {
	return a.adapter.Dial(ctx, a.address, p.privateData(), a.config())
}

// pingWhile makes numbered round trips for as long as more says, and counts them.
func pingWhile(ctx context.Context, ep *rc.Endpoint, more func(done int) bool) (done int, err error) {
	var out, in [messageSize]byte
	for ; more(done); done++ {
		binary.LittleEndian.PutUint64(out[:], uint64(done)+1)
		if err := ep.Send(ctx, out[:]); err != nil {
			return done, err
		}
		if _, err := ep.Recv(ctx, in[:]); err != nil {
			return done, err
		}
		if in != out {
			return done, errors.New("the echo differs")
		}
	}
	return done, nil
}
