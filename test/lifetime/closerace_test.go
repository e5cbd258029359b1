package lifetime

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// calls holds a call for each method, by its name.
type calls map[string]func() error

// errNone is the result of a method that has no error to return.
var errNone = errors.New("the method cannot fail")

func cannotFail(f func()) func() error {
	return func() error {
		f()
		return errNone
	}
}

// subject is an object with its methods. Those without arguments need no entry.
type subject struct {
	object reflect.Value
	// close is nil for an object that only its adapter closes.
	close func() error
	calls calls
	// disruptive calls may fail the others with any error until Close returns.
	disruptive calls
}

// closing is a way to close a subject.
type closing struct {
	name                  string
	byAdapter, disruption bool
}

var closings = []closing{{"itself", false, false}, {"disrupted", false, true}, {"adapter", true, false}, {"both", true, true}}

// allCalls adds the methods that take no argument to those that s lists.
func (s subject) allCalls(disruption bool) calls {
	all := calls{}
	for method, value := range s.object.Methods() {
		if name := method.Name; value.Type().NumIn() == 0 && name != "Close" && name != "Revoke" && s.disruptive[name] == nil {
			all[name] = func() error {
				results := value.Call(nil)
				if len(results) == 0 || results[len(results)-1].Type() != reflect.TypeFor[error]() {
					return errNone
				}
				err, _ := results[len(results)-1].Interface().(error)
				return err
			}
		}
	}
	if maps.Copy(all, s.calls); disruption {
		maps.Copy(all, s.disruptive)
	}
	return all
}

func TestCloseRacesEveryMethod(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		rounds := cmtest.Scale(1, 10)
		for _, kind := range subjects {
			t.Run(kind.name, func(t *testing.T) {
				if kind.leftOnPD {
					device.CheckLeaks(t, device.AllowOpenAtClose())
				} else {
					device.CheckLeaks(t)
				}
				far := newFarEnd(t, m)
				for round := 0; round < rounds && !t.Failed(); round++ {
					for _, how := range closings {
						scoped(t, func(t testing.TB) {
							h := m.NewHostOn(t, far.Link, far.Link.Addr, patient)
							race(t, h, kind.build(t, h, far), how, time.Duration(round%5)*time.Millisecond)
						})
					}
				}
			})
		}
		t.Logf("%d races", rounds*len(subjects)*len(closings))
	})
}

// race calls every method over and over, closes s after a delay, and calls
// each once more.
func race(t testing.TB, h *cmtest.Host, s subject, how closing, delay time.Duration) {
	var started, callers, closers sync.WaitGroup
	closed := make(chan struct{})
	for name, call := range s.allCalls(how.disruption) {
		started.Add(1)
		callers.Go(func() {
			started.Done()
			if err := untilFailureOr(closed, call); err != nil && !how.disruption {
				assert.ErrorIs(t, err, net.ErrClosed, "closed by %s: %s during Close", how.name, name)
			}
			<-closed
			if err := call(); err != errNone {
				assert.ErrorIs(t, err, net.ErrClosed, "closed by %s: %s after Close", how.name, name)
			}
		})
	}
	started.Wait()
	time.Sleep(delay)

	first, second := s.close, s.close
	if how.byAdapter || s.close == nil {
		if first = h.Close; !how.disruption || s.close == nil {
			second = h.Close
		}
	}
	// Whichever returns first vouches for the whole of the closing.
	returned := sync.OnceFunc(func() { close(closed) })
	for _, closer := range []func() error{first, second} {
		closers.Go(func() {
			defer returned()
			if err := closer(); err != nil && !how.disruption {
				assert.ErrorIs(t, err, os.ErrDeadlineExceeded, "closed by %s: Close", how.name)
			}
		})
	}
	closers.Wait()
	callers.Wait()
}

func untilFailureOr(stop <-chan struct{}, call func() error) error {
	for {
		if err := call(); err != nil && err != errNone {
			return err
		}
		select {
		case <-stop:
			return nil
		case <-time.After(100 * time.Microsecond): // or the pollers would starve
		}
	}
}

func TestTheCloseRacesLeaveNoMethodOut(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		far, raced := newFarEnd(t, m), map[string]bool{}
		for _, kind := range subjects {
			// Each is closed before the next, or its dialer would keep the machine busy.
			var s subject
			scoped(t, func(t testing.TB) {
				h := m.NewHostOn(t, far.Link, far.Link.Addr, patient)
				if s = kind.build(t, h, far); s.close == nil {
					return
				}
				if err := s.close(); err != nil {
					assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
				}
			})
			all := s.allCalls(true)
			for method := range s.object.Type().Methods() {
				name := fmt.Sprint(s.object.Type(), ".", method.Name)
				raced[name] = raced[name] || all[method.Name] != nil || method.Name == "Close" || method.Name == "Revoke"
			}
		}
		for name, ok := range raced {
			assert.True(t, ok, "no subject calls %s", name)
		}
	})
}

// discard closes what a call has made, if it has.
func discard[T io.Closer](made T, err error) error {
	if err == nil {
		_ = made.Close()
	}
	return err
}
