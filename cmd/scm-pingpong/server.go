package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"sync"

	"github.com/purerdma/purerdma/scm"
)

// server answers requests, each on a goroutine of its own.
type server struct {
	options *options
	adapter *adapter
	log     *log.Logger
	// ended hears of each session, and may be called concurrently.
	ended func(s *session, err error)

	mu        sync.Mutex
	groups    map[uint32]*group
	lastGroup uint32
}

func newServer(o *options, a *adapter, messages io.Writer) *server {
	return &server{options: o, adapter: a, log: log.New(messages, "", 0), ended: func(*session, error) {}, groups: map[uint32]*group{}}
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
	l, err := a.listen(o.address())
	if err != nil {
		return err
	}
	s := newServer(o, a, stderr)
	var printing sync.Mutex
	s.ended = func(served *session, err error) {
		if err == nil {
			s.log.Printf("%v: served %v", served.request.RemoteAddr(), served)
		} else if o.keep {
			s.log.Print(err)
		}
		if o.json {
			printing.Lock()
			defer printing.Unlock()
			if err := writeJSON(stdout, served.result(err)); err != nil {
				s.log.Print(err)
			}
		}
	}
	s.log.Printf("listening on %v (%s; %s port %d, GID %v)", l.addr, managerNames[o.manager], a.Device().Name(), a.Port(), source.GID)
	return s.serve(ctx, l)
}

// serve returns when ctx ends or, without --keep, with the first client's outcome.
func (s *server) serve(interrupt context.Context, l *listener) (err error) {
	ctx, cancel := context.WithCancel(interrupt)
	var wg sync.WaitGroup
	var outcome error
	defer func() {
		cancel()
		wg.Wait()
		err = errors.Join(err, outcome)
	}()
	for busy := false; ; {
		req, err := l.next(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		session, err := s.newSession(req)
		switch {
		case err != nil:
			s.turnAway(req, err)
		case session.plan.mode == modeMember:
			wg.Go(func() { s.join(req, session.plan) })
		case s.options.keep:
			wg.Go(func() { _ = s.attend(ctx, session) })
		case busy:
			s.turnAway(req, errors.New("it is busy, and was started without --keep"))
		default:
			busy = true
			wg.Go(func() {
				outcome = s.attend(ctx, session)
				cancel()
			})
		}
	}
}

func (s *server) attend(ctx context.Context, session *session) error {
	err := session.run(ctx)
	if ctx.Err() != nil && !errors.Is(err, errCorrupt) {
		err = nil // an interrupt is no failure
	}
	if err != nil {
		err = fmt.Errorf("%v: %w", session.request.RemoteAddr(), err)
	}
	s.ended(session, err)
	return err
}

func (s *server) turnAway(req request, reason error) {
	s.log.Printf("%v: rejected: %v", req.RemoteAddr(), reason)
	reject(req, reason.Error())
}

// reject gives as much of the reason as either manager carries.
func reject(req request, reason string) {
	_ = req.Reject([]byte(reason[:min(len(reason), scm.MaxPrivateData)])) // fails only if the client has left
}
