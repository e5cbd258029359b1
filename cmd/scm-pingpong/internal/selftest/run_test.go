package selftest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func returning(name string, err error) step {
	return step{name, func(context.Context) error { return err }}
}

// waiting returns nil when its context ends, as a wait does that finds its completion only then.
func waiting(name string) step {
	return step{name, func(ctx context.Context) error { <-ctx.Done(); return nil }}
}

func TestEveryStepGetsOneLine(t *testing.T) {
	var text strings.Builder
	suite := NewSuite(&text, time.Hour)
	results := suite.run(t.Context(), []group{
		{returning("a", nil), returning("b", errors.Join(errors.New("one"), errors.New("two"))), returning("c", nil)},
		{returning("d", errors.New("broken")), returning("e", nil)},
		{returning("f", fmt.Errorf("no UC: %w", errors.ErrUnsupported)), returning("g", nil)},
	})
	assert.Len(t, results, 7)
	assert.EqualError(t, suite.Finish(), "2 of the steps failed")
	assert.Equal(t, `  pass     a
  FAIL     b: one; two
  pass     c
  FAIL     d: broken
  not run  e: "d" has failed
  not run  f: no UC: unsupported operation
  not run  g: no UC: unsupported operation
steps: 2 passed, 2 failed, 3 not run
`, text.String())
}

func TestALackIsNoFailure(t *testing.T) {
	suite := NewSuite(new(strings.Builder), time.Hour)
	suite.run(t.Context(), []group{{returning("a", nil), returning("b", lack("no atomics"))}})
	assert.NoError(t, suite.Finish())
}

func TestAStepFailsAtItsLimitEvenIfItNeverReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		blocked := step{"blocked", func(context.Context) error { <-release; return nil }}
		suite := NewSuite(new(strings.Builder), 10*time.Second)
		assert.Equal(t, []Result{
			{"late", Fail, "timed out after 10s (see --timeout)", 10},
			{"blocked", Fail, "timed out after 10s (see --timeout)\na call has not returned", 13},
			{"next", Pass, "", 0},
		}, suite.run(t.Context(), []group{{waiting("late")}, {blocked}, {returning("next", nil)}}))
	})
}

func TestAllStepsTogetherTakeAMinuteAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := WithTotalLimit(t.Context(), 10*time.Second)
		defer cancel()
		slow := step{"slow", func(ctx context.Context) error {
			select {
			case <-ctx.Done():
			case <-time.After(9 * time.Second):
			}
			return nil
		}}
		start, suite := time.Now(), NewSuite(new(strings.Builder), 10*time.Second)
		results := suite.run(ctx, []group{{slow, slow, slow, slow}, {slow, slow, slow, slow}})
		assert.Equal(t, time.Minute, time.Since(start))
		assert.Equal(t, Pass, results[5].Outcome)
		for _, r := range results[6:] {
			assert.Equal(t, NotRun, r.Outcome)
			assert.Contains(t, r.Reason, "the limit of 1m0s is over")
		}
		assert.ErrorContains(t, suite.Finish(), "not every step was run")
	})
}
