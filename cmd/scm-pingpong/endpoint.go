package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/purerdma/purerdma/rc"
)

// tune adds the choices that hold for every endpoint of a run.
func (p plan) tune(cfg rc.Config) *rc.Config {
	cfg.MTU, cfg.Wait = p.mtu, p.wait
	return &cfg
}

// closeAfter closes a connection whose work has ended with err. After a failure
// it first breaks it off, so that Close does not wait for a silent peer, and
// the peer does not take the run for a success.
func closeAfter(ep *rc.Endpoint, err error) error {
	if err == nil {
		return ep.Close()
	}
	ep.Abort(err)
	_ = ep.Close()
	return err
}

// slots is registered memory, cut into buffers of one size.
type slots struct {
	region  *rc.Region
	buffers []rc.Buffer
}

func newSlots(register func([]byte) (*rc.Region, error), count, size int) (*slots, error) {
	region, err := register(make([]byte, count*size))
	if err != nil {
		return nil, err
	}
	s := &slots{region, make([]rc.Buffer, count)}
	for i := range s.buffers {
		s.buffers[i], _ = region.Slice(i*size, size) // within the region
	}
	return s, nil
}

// at returns the buffer for iteration i.
func (s *slots) at(i int) rc.Buffer { return s.buffers[i%len(s.buffers)] }

func (s *slots) postAll(ep *rc.Endpoint) error {
	for _, buf := range s.buffers {
		if err := ep.PostRecv(buf); err != nil {
			return err
		}
	}
	return nil
}

// payloads registers the pattern, and returns a way to each iteration's part.
func (p *pattern) payloads(ep *rc.Endpoint) (func(i int) rc.Buffer, error) {
	region, err := ep.Register(p.table)
	if err != nil {
		return nil, err
	}
	return func(i int) rc.Buffer {
		buf, _ := region.Slice(p.offset(i), p.size) // within the table
		return buf
	}, nil
}

// awaitClose serves a client that has nothing more to say.
func awaitClose(ctx context.Context, ep *rc.Endpoint) error {
	n, err := ep.Recv(ctx, make([]byte, ep.Info().MaxMessage))
	if err == nil {
		return fmt.Errorf("an unexpected message of %d bytes", n)
	}
	return unlessClosed(err)
}

// unlessClosed drops the error of a client that has left in good order.
func unlessClosed(err error) error {
	if err == io.EOF || errors.Is(err, rc.ErrPeerClosed) {
		return nil
	}
	return err
}
