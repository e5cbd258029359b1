package queue

import (
	"context"
	"sync"
)

// Line gives blocked calls their turns, one at a time and in the order of their
// arrival, so that a completion wakes one of them and none is overtaken. The zero
// value is empty.
type Line struct {
	members int // the one whose turn it is, and those that wait
	// turn holds a value while members is not zero and none of them has the turn.
	turn chan struct{}
}

// Empty reports whether a call can go ahead without overtaking another.
func (l *Line) Empty() bool { return l.members == 0 }

// Enter waits for the caller's turn, unless ctx ends first. It releases lock meanwhile.
func (l *Line) Enter(ctx context.Context, lock sync.Locker) (err error) {
	l.members++
	if l.members == 1 {
		return nil
	}
	if l.turn == nil {
		l.turn = make(chan struct{}, 1)
	}
	lock.Unlock()
	select {
	case <-l.turn:
	case <-ctx.Done():
		err = ctx.Err()
	}
	lock.Lock()
	if err != nil {
		l.members--
		if l.members == 0 {
			<-l.turn
		}
	}
	return err
}

// Leave ends the caller's turn.
func (l *Line) Leave() {
	l.members--
	if l.members > 0 {
		l.turn <- struct{}{}
	}
}
