package cma

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// channel is an adapter's event channel, with the goroutine that reads it.
//
// The reader sends only commands that the kernel answers at once. Those that
// sleep run on their callers, or as chores if they have none.
type channel struct {
	cm    *abi.CM
	log   *slog.Logger
	turns *turns

	stopped chan struct{} // closed when the reader has ended

	// mu comes after every other lock, and is never held across a command.
	mu sync.Mutex
	// ids has every live cm_id. Its keys are never reused, as the kernel's
	// numbers are, so a late event cannot reach the wrong one.
	ids            map[uint64]*id
	lastKey        uint64
	reaped, failed uint64
	chores         []func() // the first is running
	closed         bool
	err            error // why the reader has ended
	working        sync.WaitGroup
}

func openChannel(device string, log *slog.Logger) (*channel, error) {
	fd, err := openNode()
	if err != nil {
		return nil, err
	}
	cm, err := abi.NewCM(fd)
	if err != nil {
		return nil, err
	}
	ch := &channel{cm: cm, log: log, turns: newTurns(device, log), stopped: make(chan struct{}), ids: map[uint64]*id{}}
	go ch.read()
	return ch, nil
}

func openNode() (int, error) {
	const name = "rdma_cm"
	var major, minor uint32
	text, _ := os.ReadFile("/sys/class/misc/" + name + "/dev") // without it, the name alone must do
	if _, err := fmt.Sscanf(string(text), "%d:%d", &major, &minor); err == nil {
		number := unix.Mkdev(major, minor)
		return sys.OpenNode(sys.FindNode(name, number), number)
	}
	fd, err := sys.OpenNode(filepath.Join(sys.NodeDir, name), 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		err = fmt.Errorf("%w; the host needs `modprobe rdma_ucm`", err)
	}
	return fd, err
}

func (ch *channel) read() {
	defer close(ch.stopped)
	err := ch.cm.ReadEvents(ch.dispatch)
	if err != net.ErrClosed {
		ch.log.Warn("rdma_cm's events can no longer be read", "err", err)
	}
	ch.mu.Lock()
	ch.err = err
	ch.mu.Unlock()
	for _, c := range ch.liveIDs() {
		c.fail(err)
	}
}

// dispatch keeps nothing of event, nor do the handlers.
func (ch *channel) dispatch(event *abi.CMEvent) {
	ch.mu.Lock()
	to := ch.ids[event.Key]
	ch.mu.Unlock()
	switch {
	case to != nil:
		to.deliver(event)
	case event.Type == abi.CMConnectRequest:
		// Its listener has just gone, but reading the event made the cm_id ours.
		orphan := ch.adopt(event.ID)
		ch.later(func() { orphan.refuse(errListenerClosed) })
	}
}

// newID makes a cm_id, which the caller must destroy.
func (ch *channel) newID(space abi.PortSpace, state cr.State) (_ *id, err error) {
	c := ch.enter(state, 0)
	if c.handle, err = ch.cm.CreateID(c.key, space); err != nil {
		ch.leave(c, err)
		return nil, fmt.Errorf("create a cm_id: %w", err)
	}
	return c, nil
}

// adopt takes over the cm_id that a request came with.
func (ch *channel) adopt(handle abi.CMID) *id { return ch.enter(cr.StateAcceptingData, handle) }

func (ch *channel) enter(state cr.State, handle abi.CMID) *id {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.lastKey++
	c := &id{channel: ch, key: ch.lastKey, state: state, handle: handle, failure: ch.err, arrived: make(chan struct{}, 1)}
	ch.ids[c.key] = c
	return c
}

// leave forgets c. failure is why its handshake failed, or nil.
func (ch *channel) leave(c *id, failure error) {
	if failure != nil {
		ch.log.Info("handshake failed", "err", failure)
	}
	ch.mu.Lock()
	defer ch.mu.Unlock()
	delete(ch.ids, c.key)
	if c.state != uncounted {
		ch.reaped++
		if failure != nil {
			ch.failed++
		}
	}
}

// later runs chore on a goroutine that lives while there are any. Once close has
// begun it drops the chore, whose cm_id goes with the channel.
func (ch *channel) later(chore func()) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.closed {
		return
	}
	if ch.chores = append(ch.chores, chore); len(ch.chores) == 1 {
		ch.working.Go(ch.work)
	}
}

func (ch *channel) work() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	for len(ch.chores) > 0 {
		chore := ch.chores[0]
		ch.mu.Unlock()
		chore()
		ch.mu.Lock()
		ch.chores[0], ch.chores = nil, ch.chores[1:]
	}
}

func (ch *channel) addCounts(s *cr.Stats) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	for _, c := range ch.ids {
		if c.state != uncounted {
			s.Records[c.state]++
		}
	}
	s.Reaped += ch.reaped
	s.HandshakesFailed += ch.failed
}

// close comes after the last QP and listener. The cm_ids that are left then are
// the watch and unanswered requests and disconnects.
func (ch *channel) close() error {
	ch.mu.Lock()
	ch.closed = true
	ch.mu.Unlock()
	ch.working.Wait()
	for _, c := range ch.liveIDs() {
		c.destroy(nil) // closing the node would, but under one time limit for them all
	}
	return ch.turns.await(startTask(func() error {
		ch.drain() // those that another goroutine is destroying
		err := ch.turns.take(ch.cm.Close)
		<-ch.stopped
		ch.drain() // those that the reader has adopted meanwhile
		return err
	}))
}

// drain destroys the cm_ids that are left, and waits for them without a limit.
func (ch *channel) drain() {
	for _, c := range ch.liveIDs() {
		destruction, _ := c.startDestruction(nil, nil)
		<-destruction.done
	}
}

func (ch *channel) liveIDs() []*id {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return slices.Collect(maps.Values(ch.ids))
}
