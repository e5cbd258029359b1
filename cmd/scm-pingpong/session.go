package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
)

// session is the server's state for one client.
type session struct {
	*server
	request manager.Request
	plan    plan
	foreign bool // the client is another program, and gets a plain echo
	done    atomic.Int64
}

// newSession reads the client's plan. The server's --wait and --timeout replace
// the client's, and its --mtu is an upper limit.
func (s *server) newSession(req manager.Request) (*session, error) {
	own, given := s.options.plan, s.options.given
	p, err := decodePlan(req.PrivateData())
	foreign := err == errForeign
	switch {
	case foreign:
		p = plan{wait: own.wait, size: max(own.size, plainEchoSize), timeout: own.timeout}
		if req.IsUD() {
			p.mode = modeUD
		}
	case err != nil:
		return nil, err
	case req.IsUD() != (p.mode == modeUD):
		return nil, errors.New("the request and its private data differ in transport")
	}
	if given["wait"] || given["events"] {
		p.wait = own.wait
	}
	if given["timeout"] {
		p.timeout = own.timeout
	}
	if given["mtu"] && (p.mtu == 0 || own.mtu < p.mtu) {
		p.mtu = own.mtu
	}
	return &session{server: s, request: req, plan: p, foreign: foreign}, nil
}

func (s *session) run(ctx context.Context) error {
	switch {
	case s.plan.mode == modeUD:
		return s.echoDatagrams(ctx)
	case s.foreign:
		return s.echoForeign(ctx)
	case s.plan.mode == modeStream:
		return s.serveStream(ctx)
	case s.plan.mode == modeConnections:
		return s.serveGroup(ctx)
	case s.plan.op != opSend:
		return s.shareMemory(ctx)
	case s.plan.bandwidth:
		return s.verifySends(ctx)
	}
	return s.echoMessages(ctx)
}

// String says what has been served.
func (s *session) String() string {
	switch {
	case s.foreign:
		return fmt.Sprintf("a plain echo, %d messages", s.done.Load())
	case s.plan.op == opRead || s.plan.op == opAtomic: // which only the client can count
		return fmt.Sprintf("%v, %d bytes each", s.plan, s.plan.size)
	}
	return fmt.Sprintf("%v, %d x %d bytes", s.plan, s.done.Load(), s.plan.size)
}

// withEndpoint accepts, calls use, and closes the endpoint.
func (s *session) withEndpoint(ctx context.Context, cfg rc.Config, w acceptData, use func(*rc.Endpoint) error) error {
	ep, err := s.request.Accept(ctx, w.encode(), s.plan.endpointConfig(cfg))
	if err != nil {
		return err
	}
	return closeAfter(ep, use(ep))
}

func (s *session) watch(ctx context.Context, work func(context.Context) error) error {
	return withStallTimeout(ctx, s.plan.timeout, &s.done, work)
}

// register pins memory before the request is answered, so that a failure can
// be told to the client.
func (s *session) register(memory []byte) (*rc.Region, error) {
	region, err := rc.Register(s.adapter.PD(), memory)
	if err != nil {
		return nil, s.refusePinning(memory, err)
	}
	return region, nil
}

func (s *session) refusePinning(memory []byte, err error) error {
	return s.refuse(fmt.Sprintf("it cannot pin %d bytes; see its memlock limit", len(memory)), err)
}

func (s *session) refuse(reason string, err error) error {
	reject(s.request, reason)
	return fmt.Errorf("rejected: %s: %w", reason, err)
}
