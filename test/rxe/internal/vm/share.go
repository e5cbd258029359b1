package vm

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// SharedEnv names the variable that holds the socket of a shared guest.
const SharedEnv = "PURERDMA_SHARED_GUEST"

// A client of a shared guest sends one byte with its standard output and error attached, then a
// sharedRequest, then a syscall.Signal for each signal. It gets one sharedResult.
type (
	sharedRequest struct {
		Kernel string
		Task   task
	}
	sharedResult struct {
		Status int
		Err    string
	}
)

// Share runs the programs of those who connect to listener, one after another, in one guest of the
// Job's image. The guest boots for the first program, and again after one that has failed, which may
// have left anything behind. Share returns when listener is closed.
func (j *Job) Share(listener *net.UnixListener) error {
	shared := sharedGuest{job: j}
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return shared.stop(j.Stderr, nil)
		}
		if err != nil {
			return shared.stop(j.Stderr, err)
		}
		var result sharedResult
		result.Status, err = shared.serve(conn)
		if err != nil {
			result.Err = err.Error()
		}
		_ = gob.NewEncoder(conn).Encode(result) // a client that has gone needs none
		_ = conn.Close()
	}
}

type sharedGuest struct {
	job   *Job
	guest *guest // nil until a program needs one
}

func (s *sharedGuest) stop(log io.Writer, cause error) error {
	g := s.guest
	if g == nil {
		return cause
	}
	s.guest = nil
	return g.stop(log, cause)
}

func (s *sharedGuest) serve(conn *net.UnixConn) (status int, err error) {
	stdout, stderr, err := receiveFiles(conn)
	if err != nil {
		return 0, err
	}
	defer stdout.Close()
	defer stderr.Close()
	var request sharedRequest
	decoder := gob.NewDecoder(conn)
	if err := decoder.Decode(&request); err != nil {
		return 0, err
	}
	if request.Kernel != s.job.Image.Source {
		return 0, fmt.Errorf("the shared guest has kernel %s, not %s; unset %s for a guest of your own", s.job.Image.Source, request.Kernel, SharedEnv)
	}

	if s.guest == nil {
		s.guest, err = s.job.start(s.job.Stderr)
		if err != nil {
			return 0, err
		}
	}
	status, err = s.guest.run(request.Task, streams{nil, stdout, stderr, func(_ context.Context, send func(syscall.Signal)) {
		var signal syscall.Signal
		for decoder.Decode(&signal) == nil {
			send(signal)
		}
		send(syscall.SIGKILL) // the client has gone, or the program has ended
	}})
	if err == nil && status == 0 {
		err = s.guest.dropFileCaches()
	}
	if err == nil && status == 0 {
		err = s.guest.report(stderr, false)
	}
	if err != nil || status != 0 {
		err = s.stop(stderr, err)
	}
	return status, err
}

// dropFileCaches lets the next program see the host's files as they are then.
func (g *guest) dropFileCaches() error {
	ctx, cancel := context.WithTimeout(context.Background(), silence)
	defer cancel()
	return g.agent.DropFileCaches(ctx)
}

func receiveFiles(conn *net.UnixConn) (stdout, stderr *os.File, err error) {
	control := make([]byte, unix.CmsgSpace(2*4))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	var fds []int
	if len(messages) == 1 {
		fds, err = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) != 2 {
		return nil, nil, errors.Join(errors.New("the client did not send its two output files"), err)
	}
	return os.NewFile(uintptr(fds[0]), "stdout"), os.NewFile(uintptr(fds[1]), "stderr"), nil
}

// RunShared is [Job.Run] in the guest that [Job.Share] serves at socket, when its turn comes. The
// program has no standard input, and a second guest whether it asks for one or not.
func (j *Job) RunShared(socket string) (status int, err error) {
	t, err := j.task()
	if err != nil {
		return 0, err
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return 0, fmt.Errorf("the guest that %s names: %w", SharedEnv, err)
	}
	defer conn.Close()
	_, _, err = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(int(j.Stdout.Fd()), int(j.Stderr.Fd())), nil)
	encoder := gob.NewEncoder(conn)
	if err == nil {
		err = encoder.Encode(sharedRequest{j.Image.Source, t})
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go forwardSignal(ctx, func(signal syscall.Signal) { _ = encoder.Encode(signal) })
	var result sharedResult
	if err == nil {
		err = gob.NewDecoder(conn).Decode(&result)
	}
	if err != nil {
		return 0, fmt.Errorf("the shared guest went away: %w", err)
	}
	if result.Err != "" {
		return 0, errors.New(result.Err)
	}
	return result.Status, nil
}
