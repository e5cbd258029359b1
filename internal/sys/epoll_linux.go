package sys

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Epoll watches sockets for one goroutine, which parks in the Go runtime and so
// holds no thread. Events are level-triggered: one read or accept for each is
// enough, and no socket can starve the others. They carry an id, which unlike a
// descriptor need never be reused.
type Epoll struct {
	fd   int
	file *os.File // wraps fd; a read deadline in the past ends Wait
	raw  syscall.RawConn

	poll    func(uintptr) bool // fills the rest
	events  [128]unix.EpollEvent
	ready   int
	pollErr error
}

// NewEpoll returns an empty set.
func NewEpoll() (*Epoll, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(fd, true)
	e := &Epoll{fd: fd, file: os.NewFile(uintptr(fd), "epoll")}
	if err == nil {
		// This fails if the runtime could not take the file on.
		err = e.file.SetReadDeadline(time.Time{})
	}
	if err == nil {
		e.raw, err = e.file.SyscallConn()
	}
	if err != nil {
		e.Close()
		return nil, err
	}
	e.poll = func(uintptr) bool {
		for {
			e.ready, e.pollErr = unix.EpollWait(fd, e.events[:], 0)
			if e.pollErr != EINTR {
				return e.ready != 0
			}
		}
	}
	return e, nil
}

// Add starts to watch s, until it is closed.
func (e *Epoll) Add(s Socket, id uint64, in Interest) error {
	return e.control(unix.EPOLL_CTL_ADD, s, id, in)
}

// Change changes what is reported of s.
func (e *Epoll) Change(s Socket, id uint64, in Interest) error {
	return e.control(unix.EPOLL_CTL_MOD, s, id, in)
}

func (e *Epoll) control(op int, s Socket, id uint64, in Interest) error {
	event := unix.EpollEvent{Events: uint32(in), Fd: int32(id), Pad: int32(id >> 32)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(e.fd, op, int(s), &event))
}

// Wait blocks until a socket is ready or Wake is called, and then calls handle with
// the id of each ready socket.
func (e *Epoll) Wait(handle func(id uint64)) error {
	err := e.raw.Read(e.poll)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = e.file.SetReadDeadline(time.Time{})
		e.poll(0) // Read did not look, and repeated wake-ups must not starve the sockets
	}
	if err = errors.Join(err, e.pollErr); err != nil {
		return err
	}
	for _, event := range e.events[:e.ready] {
		handle(uint64(uint32(event.Fd)) | uint64(event.Pad)<<32)
	}
	return nil
}

// Wake ends the current or the next Wait. After Close it does nothing.
func (e *Epoll) Wake() { _ = e.file.SetReadDeadline(time.Unix(1, 0)) }

// Close frees the set.
func (e *Epoll) Close() { _ = e.file.Close() }
