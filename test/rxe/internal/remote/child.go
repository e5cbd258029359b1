package remote

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A child is a process that leads its own group.
type child struct {
	cmd        *exec.Cmd
	ended      <-chan struct{}
	stdin      io.WriteCloser
	outputs    []*os.File
	forwarding sync.WaitGroup
	cgroup     string
}

func startChild(command Command, cgroups string, emit func(eventKind, []byte)) (_ *child, err error) {
	path, err := command.program()
	if err != nil {
		return nil, err
	}
	cmd := &exec.Cmd{Path: path, Args: command.Args, Env: command.Env, Dir: command.Dir, SysProcAttr: &syscall.SysProcAttr{}}
	c := &child{cmd: cmd}
	defer func() {
		if err != nil {
			c.release()
		}
	}()

	if cgroups != "" {
		if c.cgroup, err = os.MkdirTemp(cgroups, "process-"); err != nil {
			return nil, err
		}
		dir, err := os.Open(c.cgroup)
		if err != nil {
			return nil, err
		}
		defer dir.Close()
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
	}
	for kind, target := range map[eventKind]*io.Writer{eventStdout: &cmd.Stdout, eventStderr: &cmd.Stderr} {
		r, w, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		defer w.Close()
		*target, c.outputs = w, append(c.outputs, r)
		c.forwarding.Go(func() { forward(r, func(data []byte) { emit(kind, data) }) })
	}
	if command.Combined {
		cmd.Stderr = cmd.Stdout
	}
	if c.stdin, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	c.ended, err = StartBound(cmd)
	return c, err
}

// program finds the command by its own PATH, which is not the server's.
func (c Command) program() (string, error) {
	name, search := c.Args[0], ""
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, variable := range c.Env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			search = value
		}
	}
	for _, dir := range filepath.SplitList(search) {
		if path, err := exec.LookPath(dir + "/" + name); err == nil {
			return path, nil
		}
	}
	return "", &exec.Error{Name: name, Err: exec.ErrNotFound}
}

// forward copies a pipe to its end or, once its deadline has passed, until it is empty. A process
// that left the group may keep it open for ever.
func forward(pipe *os.File, emit func([]byte)) {
	buffer := make([]byte, 64<<10) // a full pipe
	for {
		n, err := pipe.Read(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			if raw, err := pipe.SyscallConn(); err == nil {
				_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), buffer) })
			}
		}
		if n > 0 {
			emit(buffer[:n])
		}
		if err != nil {
			return
		}
	}
}

func (c *child) signal(signal syscall.Signal) error {
	pid := c.cmd.Process.Pid
	if err := unix.Kill(-pid, signal); err != nil && !errors.Is(err, unix.ESRCH) {
		return err
	}
	for signal == unix.SIGSTOP {
		var info unix.Siginfo
		if err := unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return nil
}

// wait returns once the process has ended and its output is sent. The rest of its group is killed.
func (c *child) wait() syscall.WaitStatus {
	<-c.ended
	_ = c.signal(unix.SIGKILL)
	c.release()
	return c.cmd.ProcessState.Sys().(syscall.WaitStatus)
}

func (c *child) release() {
	for _, pipe := range c.outputs {
		_ = pipe.SetReadDeadline(time.Now())
	}
	c.forwarding.Wait()
	for _, pipe := range c.outputs {
		_ = pipe.Close()
	}
	if c.cgroup != "" {
		_ = os.Remove(c.cgroup)
	}
}
