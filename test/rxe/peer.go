package rxe

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/purerdma/purerdma/test/rxe/internal/remote"
	"github.com/purerdma/purerdma/test/rxe/internal/softroce"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

// otherGuest is the way to the second guest. It is opened before the tests start, so that no test
// sees a descriptor or goroutine appear and stay.
var otherGuest struct {
	client *remote.Client
	err    error

	mu    sync.Mutex       // held by the test that has the wire
	local softroce.WireEnd // this guest's end, as last set
}

func connectPeer() {
	port, err := vm.OpenPeer()
	if err != nil {
		otherGuest.err = err
		return
	}
	otherGuest.client = remote.NewClient(port)
}

// releasePeer leaves the second guest ready for the next package, which a shared guest may run.
func releasePeer() {
	if otherGuest.client == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), processPatience)
	defer cancel()
	if err := otherGuest.client.End(ctx); err != nil {
		exit(fmt.Errorf("leaving the second guest: %w", err))
	}
}

// A Peer is a second guest and the wire to it. Processes there are controlled over a separate
// path, which no fault on the wire touches. Its methods fail the test if they cannot do their work,
// so they belong on the test's own goroutine.
type Peer struct {
	// Local is this guest's end of the wire. It exists beside the link of [Require] until the test ends.
	Local Link
	// Remote is the other end, and the other guest's only RDMA device. The zone of its link-local
	// address is right on both guests.
	Remote Link

	t             testing.TB
	local, remote softroce.WireEnd
}

// RequirePeer gives the test the second guest, on a sound wire with an MTU of 1500. When the test
// ends its processes are killed and its faults undone, and it fails if it still has Local open.
// Tests take turns at the wire, so a test must not ask for it while its parent has it.
//
// The package must pass [TwoHosts] to [Main]. On a real host this acts as [RequireGuest] does.
func RequirePeer(t testing.TB) *Peer {
	t.Helper()
	RequireGuest(t)
	if otherGuest.client == nil {
		if otherGuest.err == nil || errors.Is(otherGuest.err, os.ErrNotExist) {
			t.Fatal("needs a second guest: TestMain must call rxe.Main(m, rxe.TwoHosts())")
		}
		t.Fatalf("reaching the second guest: %v", otherGuest.err)
	}
	otherGuest.mu.Lock()
	t.Cleanup(otherGuest.mu.Unlock)

	p := &Peer{t: t}
	t.Cleanup(func() {
		if err := p.local.Spec().DeleteDevice(); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(p.Restore)
	p.local, p.remote = soundWire()
	p.Local, p.Remote = p.apply()
	return p
}

func soundWire() (local, remote softroce.WireEnd) {
	return softroce.WireEnd{Host: 1, MTU: 1500}, softroce.WireEnd{Host: 2, MTU: 1500}
}

func (p *Peer) apply() (local, remote Link) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), vm.BootTime)
	defer cancel()
	device, err := otherGuest.client.SetWire(ctx, p.remote)
	if err != nil {
		p.t.Fatalf("the second guest's end of the wire: %v", err)
	}
	err = p.local.Apply(otherGuest.local)
	otherGuest.local = p.local
	if err != nil {
		p.t.Fatalf("this guest's end of the wire: %v", err)
	}
	return linkOf(softroce.Describe(p.local.Spec().Name)), linkOf(device)
}

// Start runs a role of this test binary on the other guest, where its link is Remote.
func (p *Peer) Start(role string, args ...string) *Process {
	p.t.Helper()
	return start(p.t, otherGuest.client, role, roleCommand(p.t, p.Remote, role, args))
}

// Shell runs a shell command on the other guest, which sees the host's files as this one does but
// not what this one has written.
func (p *Peer) Shell(script string) *Process {
	p.t.Helper()
	return start(p.t, otherGuest.client, script, command(p.t, "/bin/sh", "-c", script))
}

// SetLoss drops a fraction of the packets at random, in each direction: 0.02 is 2%.
func (p *Peer) SetLoss(fraction float64) {
	p.t.Helper()
	if !(fraction >= 0 && fraction <= 1) {
		p.t.Fatalf("a loss of %v is not between 0 and 1", fraction)
	}
	p.local.Loss, p.remote.Loss = fraction, fraction
	p.apply()
}

// SetDelay holds every packet for up to a minute in each direction, so a round trip grows by twice
// the delay.
func (p *Peer) SetDelay(delay time.Duration) {
	p.t.Helper()
	if delay < 0 || delay > time.Minute {
		p.t.Fatalf("a delay of %v is not between 0 and a minute", delay)
	}
	p.local.Delay, p.remote.Delay = delay, delay
	p.apply()
}

// SetMTU sets each interface's MTU, which its RDMA port follows. An end below 1280 has no IPv6.
func (p *Peer) SetMTU(local, remote int) {
	p.t.Helper()
	p.local.MTU, p.remote.MTU = local, remote
	p.apply()
}

// BlockRoCE silently drops UDP port 4791 in both directions, and lets all else through.
func (p *Peer) BlockRoCE() {
	p.t.Helper()
	p.local.BlockRoCE, p.remote.BlockRoCE = true, true
	p.apply()
}

// Cut silently drops everything in both directions. Both ports stay active.
func (p *Peer) Cut() {
	p.t.Helper()
	p.local.Cut, p.remote.Cut = true, true
	p.apply()
}

// LocalDown takes this guest's interface down, and returns once its port is.
func (p *Peer) LocalDown() {
	p.t.Helper()
	p.local.Down = true
	p.apply()
}

// RemoteDown takes the other guest's interface down. This guest's port stays active, as it would
// behind a switch.
func (p *Peer) RemoteDown() {
	p.t.Helper()
	p.remote.Down = true
	p.apply()
}

// Restore undoes every fault, and returns once both ports are active and have their GIDs.
func (p *Peer) Restore() {
	p.t.Helper()
	p.local, p.remote = soundWire()
	p.apply()
}
