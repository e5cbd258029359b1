package vm

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// A peer is the second guest. It boots when the first one speaks to it, so a run that selects no
// two-host test does not pay for it.
type peer struct {
	control, wire socketPair
	booted        chan struct{}
	machine       *machine
	err           error
}

func (j *Job) awaitPeer() (*peer, error) {
	control, err := newSocketPair()
	if err != nil {
		return nil, err
	}
	wire, err := newSocketPair()
	if err != nil {
		control.close()
		return nil, err
	}
	p := &peer{control: control, wire: wire, booted: make(chan struct{})}
	go func() {
		defer close(p.booted)
		defer p.control.far.Close() // so that the first guest notices when QEMU ends
		for {
			n, _, err := unix.Recvfrom(int(p.control.far.Fd()), make([]byte, 1), unix.MSG_PEEK)
			if n > 0 {
				p.machine, p.err = j.boot(peerSide, map[string]*os.File{controlPort: p.control.far}, p.wire.far)
			}
			if !errors.Is(err, unix.EINTR) {
				return
			}
		}
	}()
	return p, nil
}

// stop must follow the end of the first guest. It returns the peer's machine, if it ever ran.
func (p *peer) stop() (*machine, error) {
	_ = p.control.near.Close()
	<-p.booted
	p.wire.close()
	if p.machine != nil {
		p.machine.stop()
	}
	return p.machine, p.err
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
