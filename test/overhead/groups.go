package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"runtime"
	"slices"
	"time"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	// eventBatch is how many events one Group.Wait may return.
	eventBatch = 64
	// Each turn of a row has so many events for each member of the largest group.
	eventsPerMember = 5

	fewestMembers, mostMembers = 100, 10_000
)

// A series is one cell of the tables of groups, with its figure of each round.
type series struct {
	name    string
	take    func() (float64, error)
	figures []float64
}

func (s *series) median() float64 {
	_, median, _ := quartiles(s.figures)
	return median
}

// over returns the ratios of two series in the same rounds.
func (s *series) over(other *series) string {
	ratios := slices.Clone(s.figures)
	for i := range ratios {
		ratios[i] /= other.figures[i]
	}
	return spread(ratios)
}

// selfConnected makes endpoints that are their own peers, and the end of each.
func (r *rig) selfConnected(count int, cfg *rc.Config) ([]*rc.Endpoint, []*end, error) {
	endpoints, qpns := make([]*rc.Endpoint, count), map[uint32]bool{}
	for i := range endpoints {
		p, err := rc.Prepare(r.pd, 1, cfg)
		if err != nil {
			return nil, nil, err
		}
		qpns[p.QPN()] = true
		endpoints[i], err = p.Connect(rc.Peer{Path: r.path, QPN: p.QPN(), MTU: p.MTU(), ReadDepth: p.ReadDepth()})
		if err != nil {
			return nil, nil, err
		}
	}
	ends, err := takeEnds()
	return endpoints, slices.DeleteFunc(ends, func(e *end) bool { return !qpns[e.number] }), err // the pool's spare
}

// newGroup makes a group on a device of its own, with a buffer for each of a thousand messages at once.
func newGroup(members int) (*rc.Group, []*end, error) {
	r, err := newRig()
	if err != nil {
		return nil, nil, err
	}
	group, err := rc.NewGroup(r.pd, &rc.GroupConfig{RecvBuffers: 2047})
	if err != nil {
		return nil, nil, err
	}
	_, ends, err := r.selfConnected(members, &rc.Config{Group: group})
	return group, ends, err
}

// eventCost times Group.Wait alone, for messages that have arrived. They go round so
// many of the members, which are chosen and ordered at random.
func eventCost(group *rc.Group, ends []*end, active, count int) *series {
	ends = slices.Clone(ends)
	rand.Shuffle(len(ends), func(i, j int) { ends[i], ends[j] = ends[j], ends[i] })
	var events [eventBatch]rc.Event
	return &series{take: func() (float64, error) {
		var took time.Duration
		done := 0
		for ; done < count; done += eventBatch {
			for i := range eventBatch {
				ends[(done+i)%active].deliver()
			}
			start := time.Now()
			n, err := group.Wait(context.Background(), events[:])
			took += time.Since(start)
			if n != eventBatch || len(events[n-1].Data) != messageSize {
				return 0, wrongResult(n, err)
			}
		}
		return float64(took) / float64(done), nil
	}}
}

func runGroups(s settings) error {
	if s.members < fewestMembers || s.members > mostMembers {
		return fmt.Errorf("-members is %d, and must be from %d to %d", s.members, fewestMembers, mostMembers)
	}
	if err := model.SetTrace(true); err != nil {
		return err
	}
	sizes, count := []int{s.members / 100, s.members / 10, s.members}, eventsPerMember*s.members
	var few, all []*series
	for _, size := range sizes {
		group, ends, err := newGroup(size)
		if err != nil {
			return err
		}
		few, all = append(few, eventCost(group, ends, sizes[0], count)), append(all, eventCost(group, ends, size, count))
	}
	grouped, groupErr := echoesOfGroup(sizes[1], count)
	auto, autoErr := echoesOfGoroutines("A goroutine each", sizes[1], count, uverbs.WaitAuto)
	asleep, asleepErr := echoesOfGoroutines("The same with `WaitSleep`", sizes[1], count, uverbs.WaitSleep)
	if err := errors.Join(groupErr, autoErr, asleepErr, model.SetTrace(false), model.SetMode(model.Idle)); err != nil {
		return err
	}
	echoes := []*series{grouped, auto, asleep}
	if err := profiled(s.profile, func() error { return takeRounds(slices.Concat(echoes, few, all), s.time) }); err != nil {
		return err
	}

	fmt.Printf("Groups on the idle ConnectX model, not on a NIC: %s, %s, %d cores. Medians of %d rounds, with quartiles.\n\n",
		runtime.Version(), runtime.GOARCH, runtime.NumCPU(), len(grouped.figures))
	fmt.Printf("| Server of %d busy connections | Echoes a second | The group's speed |\n|---|---|---|\n", sizes[1])
	for _, row := range echoes {
		fmt.Printf("| %s | %.0f | %s |\n", row.name, row.median(), grouped.over(row))
	}
	fmt.Printf("\n| Members | An event, with %d active | With all active |\n|---|---|---|\n", sizes[0])
	for i, size := range sizes {
		fmt.Printf("| %d | %.0f ns | %.0f ns |\n", size, few[i].median(), all[i].median())
	}
	return nil
}

// takeRounds gives each series a turn, in a new order, until the time is up.
func takeRounds(cells []*series, limit time.Duration) error {
	stuck := time.AfterFunc(turnTimeout, func() { log.Fatal("a message has got no answer") })
	defer stuck.Stop()
	for start := time.Now(); ; {
		for _, i := range rand.Perm(len(cells)) {
			stuck.Reset(turnTimeout)
			figure, err := cells[i].take()
			if err != nil {
				return err
			}
			cells[i].figures = append(cells[i].figures, figure)
		}
		if time.Since(start) >= limit {
			return nil
		}
	}
}
