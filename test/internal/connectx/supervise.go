package connectx

import (
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// supervise runs cmd on this process's standard files and returns its status as
// a shell would. It passes signals on, and kills cmd if this process's parent
// ends. No descendant of this process is alive when it returns.
func supervise(cmd *exec.Cmd) (int, error) {
	err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	if err != nil {
		return 0, err
	}
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	parent := os.Getppid()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	err = cmd.Start()
	if err != nil {
		return 0, err
	}
	pid := cmd.Process.Pid
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s)
		}
	}()
	if parent != 0 { // 0 is a parent outside the PID namespace
		go func() {
			awaitExit(parent)
			_ = cmd.Process.Kill()
		}()
	}
	defer killDescendants()
	for {
		var status unix.WaitStatus
		ended, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case err != nil && err != unix.EINTR:
			return 0, err
		case ended == pid && status.Signaled():
			return 128 + int(status.Signal()), nil
		case ended == pid:
			return status.ExitStatus(), nil
		}
	}
}

// awaitExit waits for the whole process. PR_SET_PDEATHSIG would fire when the
// thread that started this process ends.
func awaitExit(pid int) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err == unix.ESRCH {
		return
	} else if err != nil {
		logf("cannot watch the parent process: %v", err)
		select {}
	}
	for err = unix.EINTR; err == unix.EINTR; {
		_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1)
	}
}

// killDescendants relies on orphans' becoming children of this subreaper.
func killDescendants() {
	self := strconv.Itoa(os.Getpid())
	for options := unix.WNOHANG; ; options = 0 {
		_, err := unix.Wait4(-1, nil, options, nil)
		if err == unix.ECHILD {
			return
		}
		paths, _ := filepath.Glob("/proc/[0-9]*/stat")
		for _, path := range paths {
			text, _ := os.ReadFile(path)
			fields := strings.Fields(string(text[strings.LastIndexByte(string(text), ')')+1:]))
			if len(fields) > 1 && fields[1] == self {
				pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
				_ = unix.Kill(pid, unix.SIGKILL)
			}
		}
	}
}
