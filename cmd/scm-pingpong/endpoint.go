package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/purerdma/purerdma/rc"
)

// endpointConfig adds the plan's MTU and wait mode to cfg.
func (p plan) endpointConfig(cfg rc.Config) *rc.Config {
	cfg.MTU, cfg.Wait = p.mtu, p.wait
	return &cfg
}

// closeAfter closes a connection whose work has ended with err. After a failure
// it aborts first, so that Close does not wait for a silent peer, and the peer
// gets an error and not io.EOF.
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

// payloads registers the pattern, and returns a function that gives each iteration's buffer.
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

// awaitClose waits for the disconnect of a client that sends no more messages.
func awaitClose(ctx context.Context, ep *rc.Endpoint) error {
	n, err := ep.Recv(ctx, make([]byte, ep.Info().MaxMessage))
	if err == nil {
		return fmt.Errorf("an unexpected message of %d bytes", n)
	}
	return unlessClosed(err)
}

// unlessClosed drops the error of a client that has closed its endpoint.
func unlessClosed(err error) error {
	if err == io.EOF || errors.Is(err, rc.ErrPeerClosed) {
		return nil
	}
	return err
}
