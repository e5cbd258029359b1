package vm

import (
	"errors"
	"io"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A peer is the second guest. It boots when the first one speaks to it, so a run that selects no
// two-host test does not pay for it.
type peer struct {
	control, wire socketPair
	machine       atomic.Pointer[machine] // nil if it never ran
	stopping      chan struct{}
	stopped       chan error
}

func (j *Job) awaitPeer(log io.Writer) (*peer, error) {
	control, err := newSocketPair()
	if err != nil {
		return nil, err
	}
	wire, err := newSocketPair()
	if err != nil {
		control.close()
		return nil, err
	}
	p := &peer{control: control, wire: wire, stopping: make(chan struct{}), stopped: make(chan error, 1)}
	go func() {
		defer p.control.far.Close() // so that the first guest notices when QEMU ends
		p.stopped <- p.run(j, log)
	}()
	return p, nil
}

// run returns when the machine has ended, or will never be asked for.
func (p *peer) run(j *Job, log io.Writer) error {
	n, err := 0, error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		n, _, err = unix.Recvfrom(int(p.control.far.Fd()), make([]byte, 1), unix.MSG_PEEK)
	}
	if n <= 0 {
		return nil
	}
	for attempt := 1; ; attempt++ {
		m, err := j.boot(peerSide, map[string]*os.File{controlPort: p.control.far}, p.wire.far)
		if err != nil {
			return err
		}
		p.machine.Store(m)
		select {
		case <-m.ended:
		case <-p.stopping:
			m.stop()
			return nil
		}
		if attempt == bootAttempts || !m.console.killedWhileBooting() {
			return nil
		}
		// QEMU reads the socket only once the agent has opened its port, so the request is still there.
		noteReboot(log, peerSide)
	}
}

// stop must follow the end of the first guest.
func (p *peer) stop() error {
	_ = p.control.near.Close()
	close(p.stopping)
	defer p.wire.close()
	return <-p.stopped
}

type socketPair struct{ near, far *os.File }

func newSocketPair() (socketPair, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return socketPair{}, os.NewSyscallError("socketpair", err)
	}
	return socketPair{os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket")}, nil
}

func (p socketPair) close() {
	_ = p.near.Close()
	_ = p.far.Close()
}
