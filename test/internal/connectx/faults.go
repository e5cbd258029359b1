package connectx

import (
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// faults are what a test has asked to go wrong.
type faults struct {
	creation     countdown
	objectLimits map[int]int // by process id
	failures     map[CommandName]*countdown
	delays       map[CommandName]time.Duration
	held         map[CommandName][]func(waited bool) // has a key for each command that is to be held
	cut          bool
	loss         float64
	random       *rand.Rand
}

// A countdown fails the last of the next few calls.
type countdown struct {
	left  int
	errno unix.Errno
}

func (c *countdown) tick() error {
	if c == nil || c.left <= 0 {
		return nil
	}
	c.left--
	if c.left > 0 {
		return nil
	}
	return c.errno
}

func (m *model) resetFaults() {
	for name := range m.held {
		m.release(name)
	}
	m.faults = faults{
		objectLimits: map[int]int{}, failures: map[CommandName]*countdown{}, delays: map[CommandName]time.Duration{}, held: map[CommandName][]func(bool){},
	}
}

var creations = []CommandName{"ALLOC_PD", "REG_MR", "REG_DMABUF_MR", "ALLOC_MW", "CREATE_AH", "CREATE_CQ", "CREATE_QP", "CREATE_SRQ", "ALLOC_UAR"}

func (m *model) injectedFailure(name CommandName, p *process) error {
	err := m.failures[name].tick()
	if err != nil || !slices.Contains(creations, name) {
		return err
	}
	if limit, limited := m.objectLimits[p.pid]; limited && limit >= 0 && p.objects >= limit {
		m.reap()
		if p.objects >= limit {
			return unix.EAGAIN
		}
	}
	return m.creation.tick()
}

// admit calls carryOut under the lock, now or after the command's hold or delay.
func (m *model) admit(name CommandName, carryOut func(waited bool)) {
	if waiting, hold := m.held[name]; hold {
		m.held[name] = append(waiting, carryOut)
	} else if delay := m.delays[name]; delay > 0 {
		time.AfterFunc(delay, func() {
			m.mu.Lock()
			defer m.mu.Unlock()
			carryOut(true)
		})
	} else {
		carryOut(false)
	}
}

func (m *model) release(name CommandName) {
	waiting := m.held[name]
	delete(m.held, name)
	for _, carryOut := range waiting {
		carryOut(true)
	}
}

func (f *faults) loses() bool { return f.loss > 0 && f.random.Float64() < f.loss }
