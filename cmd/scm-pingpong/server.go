package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"sync"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/scm"
)

// server answers requests, each on a goroutine of its own.
type server struct {
	options *options
	adapter manager.Adapter
	log     *log.Logger
	stdout  io.Writer // written under mu

	mu        sync.Mutex
	groups    map[uint32]*group
	lastGroup uint32
}

func newServer(o *options, a manager.Adapter, stdout, stderr io.Writer) *server {
	return &server{options: o, adapter: a, log: log.New(stderr, "", 0), stdout: stdout, groups: map[uint32]*group{}}
}

func runServer(ctx context.Context, o *options, stdout, stderr io.Writer) (err error) {
	a, err := open(ctx, o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, a.Close()) }()
	source, err := a.DefaultGID()
	if err != nil {
		return err
	}
	l, err := a.Listen(o.address())
	if err != nil {
		return err
	}
	s := newServer(o, a, stdout, stderr)
	s.log.Printf("listening on %v (%s; %s port %d, GID %v)", l.Addr(), o.manager, a.Device().Name(), a.Port(), source.GID)
	return s.serve(ctx, l)
}

// serve returns when ctx ends or, without --keep, with the first client's outcome.
func (s *server) serve(interrupt context.Context, l manager.Listener) (err error) {
	ctx, cancel := context.WithCancel(interrupt)
	var wg sync.WaitGroup
	var outcome error
	defer func() {
		cancel()
		wg.Wait()
		err = errors.Join(err, outcome)
	}()
	for busy := false; ; {
		req, err := l.Next(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		session, err := s.newSession(req)
		switch {
		case err != nil:
			s.rejectAndLog(req, err)
		case session.plan.mode == modeMember:
			wg.Go(func() { s.join(req, session.plan) })
		case s.options.keep:
			wg.Go(func() { _ = s.runSession(ctx, session) })
		case busy:
			s.rejectAndLog(req, errors.New("it is busy, and was started without --keep"))
		default:
			busy = true
			wg.Go(func() {
				outcome = s.runSession(ctx, session)
				cancel()
			})
		}
	}
}

func (s *server) runSession(ctx context.Context, session *session) error {
	err := session.run(ctx)
	if ctx.Err() != nil && !errors.Is(err, errCorrupt) {
		err = nil // an interrupt is no failure
	}
	if err == nil {
		s.log.Printf("%v: served %v", session.request.RemoteAddr(), session)
	} else {
		err = fmt.Errorf("%v: %w", session.request.RemoteAddr(), err)
	}
	if s.options.json {
		s.mu.Lock()
		defer s.mu.Unlock()
		err = errors.Join(err, writeJSON(s.stdout, session.result(err)))
	}
	if err != nil && s.options.keep {
		s.log.Print(err)
	}
	return err
}

func (s *server) rejectAndLog(req manager.Request, reason error) {
	s.log.Printf("%v: rejected: %v", req.RemoteAddr(), reason)
	reject(req, reason.Error())
}

// reject gives as much of the reason as every manager can send.
func reject(req manager.Request, reason string) {
	_ = req.Reject([]byte(reason[:min(len(reason), scm.MaxPrivateData)])) // fails only if the client has left
}
