package remote

import (
	"os/exec"
	"runtime"
	"syscall"
)

// StartBound starts cmd in its own process group, bound to die with this process. The channel is
// closed once cmd has been waited for.
func StartBound(cmd *exec.Cmd) (<-chan struct{}, error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid, cmd.SysProcAttr.Pdeathsig = true, syscall.SIGKILL
	started, ended := make(chan error), make(chan struct{})
	go func() {
		defer close(ended)
		// The signal is sent when the parent thread ends, so that thread is kept for the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait()
		}
	}()
	return ended, <-started
}
