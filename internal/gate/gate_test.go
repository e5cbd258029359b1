package gate

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
)

func TestWaitersEnterOneAtATimeInOrderAndMayGiveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := New()
		if err := g.Enter(t.Context()); err != nil {
			t.Fatal(err)
		}
		impatient, cancel := context.WithCancel(t.Context())
		entered := make(chan int, 3)
		for i, ctx := range []context.Context{t.Context(), impatient, t.Context()} {
			go func() {
				if err := g.Enter(ctx); err == nil {
					entered <- i
				} else if err != context.Canceled {
					t.Error(err)
				}
			}()
			synctest.Wait()
		}
		cancel()
		synctest.Wait()
		var order []int
		for range 2 {
			if len(entered) > 0 {
				t.Fatalf("waiter %d came in while the gate was held", <-entered)
			}
			g.Leave()
			order = append(order, <-entered)
			synctest.Wait()
		}
		if !slices.Equal(order, []int{0, 2}) {
			t.Errorf("entered in the order %v", order)
		}
	})
}

// Neither path reaches the CQ; the endpoints' tests cover the one that does.
func TestWaitQueuesOnlyIfItMust(t *testing.T) {
	g := New()
	ctx, cancel := context.WithCancel(t.Context())
	if err := g.Enter(ctx); err != nil {
		t.Fatal(err)
	}
	cancel()
	for done, want := range map[bool]error{true: nil, false: context.Canceled} {
		if err := g.Wait(ctx, nil, 0, func() bool { return done }); err != want || len(g.turn) != 1 {
			t.Errorf("with done %v: got %v and %d holders", done, err, len(g.turn))
		}
	}
}
