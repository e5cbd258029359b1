// Package selftest holds the steps of scm-pingpong --check --full, and runs them
// under time limits. Each step moves data between two queue pairs on one port.
//
//	suite := selftest.NewSuite(os.Stdout, 10*time.Second)
//	suite.CheckPort(ctx, selftest.Port{Device: "mlx5_0", Number: 1, GIDIndex: 3}, nil, nil)
//	err := suite.Finish()
package selftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

const (
	// totalLimits is the time for all steps together, as a multiple of the limit of one.
	totalLimits = 6
	// A call that is blocked in the kernel ignores its context. It gets this
	// long to return, and is then left running.
	abandonAfter = 3 * time.Second
)

// step is one check. It reports what the device or the host lacks with an error
// that is [errors.ErrUnsupported].
type step struct {
	name string
	run  func(context.Context) error
}

// group is a list of steps that depend on the first, and are run only if it passes.
type group []step

// Outcome is how a step has ended.
type Outcome string

// The outcomes.
const (
	Pass   Outcome = "pass"
	Fail   Outcome = "fail"
	NotRun Outcome = "not run"
)

// Result is the report on one step.
type Result struct {
	Name    string  `json:"name"`
	Outcome Outcome `json:"result"`
	Reason  string  `json:"reason,omitempty"`
	Seconds float64 `json:"seconds"`
}

// String returns one line.
func (r Result) String() string {
	if r.Outcome == Pass {
		return fmt.Sprintf("%-8s %s", r.Outcome, r.Name)
	}
	outcome := strings.Replace(string(r.Outcome), string(Fail), "FAIL", 1)
	return fmt.Sprintf("%-8s %s: %s", outcome, r.Name, strings.ReplaceAll(r.Reason, "\n", "; "))
}

// lack is the reason why this device or host cannot run a step.
type lack string

func (l lack) Error() string { return string(l) }

// Is makes a lack an [errors.ErrUnsupported].
func (lack) Is(target error) bool { return target == errors.ErrUnsupported }

// WithTotalLimit returns a context that ends when the time for all steps is over.
func WithTotalLimit(ctx context.Context, stepLimit time.Duration) (context.Context, context.CancelFunc) {
	total := totalLimits * stepLimit
	return context.WithTimeoutCause(ctx, total, fmt.Errorf("the limit of %v is over; test one port with -d and -i, or raise --timeout", total))
}

// Suite runs steps, prints a line as each ends, and counts the outcomes.
type Suite struct {
	output    io.Writer
	stepLimit time.Duration
	counts    map[Outcome]int
	stopped   error // why steps were left out that could have run
	writeErr  error
}

// NewSuite returns a suite in which a step fails once it has taken stepLimit.
func NewSuite(output io.Writer, stepLimit time.Duration) *Suite {
	return &Suite{output: output, stepLimit: stepLimit, counts: map[Outcome]int{}}
}

// run runs the steps in order, and returns a result for every one. After the end of ctx none is run.
func (s *Suite) run(ctx context.Context, groups []group) (results []Result) {
	for _, group := range groups {
		var skipReason string
		for i, step := range group {
			r := Result{Name: step.name, Outcome: NotRun, Reason: skipReason}
			if skipReason == "" {
				r = s.runStep(ctx, step)
			}
			if i == 0 && r.Outcome == Fail {
				skipReason = fmt.Sprintf("%q has failed", step.name)
			} else if i == 0 {
				skipReason = r.Reason
			}
			s.counts[r.Outcome]++
			s.printf("  %v\n", r)
			results = append(results, r)
		}
	}
	return results
}

// Finish prints the counts. It returns an error if a step has failed, or the context ended before the last.
func (s *Suite) Finish() error {
	s.printf("steps: %d passed, %d failed, %d not run\n", s.counts[Pass], s.counts[Fail], s.counts[NotRun])
	var failed error
	if s.counts[Fail] > 0 {
		failed = fmt.Errorf("%d of the steps failed", s.counts[Fail])
	}
	return errors.Join(failed, s.stopped, s.writeErr)
}

func (s *Suite) printf(format string, args ...any) {
	_, err := fmt.Fprintf(s.output, format, args...)
	s.writeErr = cmp.Or(s.writeErr, err)
}

func (s *Suite) runStep(ctx context.Context, step step) Result {
	start := time.Now()
	limited, cancel := context.WithTimeout(ctx, s.stepLimit)
	defer cancel()
	err := callOrAbandon(limited, step.run)
	r := Result{Name: step.name, Outcome: Pass, Seconds: time.Since(start).Seconds()}
	switch {
	case ctx.Err() != nil:
		s.stopped = fmt.Errorf("not every step was run: %w", context.Cause(ctx))
		r.Outcome, r.Reason = NotRun, context.Cause(ctx).Error()
	case limited.Err() != nil: // also without err: a wait may find its completion only when the limit wakes it
		r.Outcome, r.Reason = Fail, errors.Join(fmt.Errorf("timed out after %v (see --timeout)", s.stepLimit), err).Error()
	case errors.Is(err, errors.ErrUnsupported):
		r.Outcome, r.Reason = NotRun, err.Error()
	case err != nil:
		r.Outcome, r.Reason = Fail, err.Error()
	}
	return r
}

// callOrAbandon returns the result of work, unless that still runs abandonAfter after the end of ctx.
func callOrAbandon(ctx context.Context, work func(context.Context) error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	done := make(chan error, 1)
	go func() { done <- work(ctx) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(abandonAfter):
		return errors.New("a call has not returned")
	}
}
