package connectx

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// SocketEnv names the variable that holds the path of the control socket.
const SocketEnv = "PURERDMA_MODEL"

// The exit statuses that stand in for the program's.
const (
	ExitUnsupported = 121 // the host forbids the namespaces or seccomp notification
	ExitViolation   = 122 // the program succeeded, but left a violation untaken
	exitUsage       = 2
	exitNoProgram   = 127
)

// A binary that links this package takes one of these roles if the variable of
// that name holds a Config. Its arguments are then the program to run.
const (
	launcherEnv = "PURERDMA_MODEL_LAUNCHER" // calls Run
	serverEnv   = "PURERDMA_MODEL_SERVER"   // is the model, inside the namespaces
)

func init() {
	for name, role := range map[string]func(Config, []string) int{launcherEnv: Run, serverEnv: serve} {
		text := os.Getenv(name)
		if text == "" {
			continue
		}
		_ = os.Unsetenv(name)
		var config Config
		err := json.Unmarshal([]byte(text), &config)
		if err != nil {
			os.Exit(complain(exitUsage, "%s: %v", name, err))
		}
		// os.Exit would sleep for a second under the race detector.
		unix.RawSyscallNoError(unix.SYS_EXIT_GROUP, uintptr(role(config, os.Args[1:])), 0, 0)
	}
}

func complain(status int, format string, args ...any) int {
	logf(format, args...)
	return status
}

func logf(format string, args ...any) { fmt.Fprintf(os.Stderr, "connectx: "+format+"\n", args...) }

func roleCommand(role string, config Config, argv []string) *exec.Cmd {
	text, _ := json.Marshal(config) // strings and booleans cannot fail
	cmd := exec.Command("/proc/self/exe", argv...)
	cmd.Args[0] = "connectx"
	cmd.Env = append(os.Environ(), role+"="+string(text))
	return cmd
}

// Command returns a command in which the calling binary does what Run does.
func Command(config Config, program string, args ...string) *exec.Cmd {
	return roleCommand(launcherEnv, config, append([]string{program}, args...))
}

// Reexec is Run for the calling program and its arguments.
func Reexec(config Config) int {
	self, err := os.Executable()
	if err != nil {
		return complain(exitNoProgram, "%v", err)
	}
	return Run(config, append([]string{self}, os.Args[1:]...))
}

// Run runs a program under a new model and returns its exit status. It ends
// all of the caller's other children too, so the caller should only exit.
func Run(config Config, argv []string) int {
	err := config.check()
	if err != nil {
		return complain(exitUsage, "%v", err)
	}
	if os.Getenv(SocketEnv) != "" {
		return complain(exitUsage, "one model cannot run inside another")
	}
	cmd := roleCommand(serverEnv, config, argv)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET}
	if !hasCapabilities(0, unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_SYS_PTRACE) {
		// The user keeps their id, so that the program does not take itself for root.
		attr, uid, gid := cmd.SysProcAttr, os.Geteuid(), os.Getegid()
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_SYS_PTRACE}
	}
	status, err := supervise(cmd)
	if err != nil {
		return unsupported(fmt.Errorf("new user, mount and network namespaces: %w", err))
	}
	return status
}

func unsupported(err error) int {
	return complain(ExitUnsupported, "this host cannot run the model: %v; run it in the guest, with `rxe-guest run connectx run ...`", err)
}

// serve builds the devices in the new namespaces and serves the program.
func serve(config Config, argv []string) int {
	m, err := newModel(config)
	if err != nil {
		return unsupported(err)
	}
	// Only this thread gets the filter, and the program inherits it from there.
	// The runtime starts no thread from a locked one.
	runtime.LockOSThread()
	listener, err := installFilter(config)
	if err != nil {
		return unsupported(fmt.Errorf("seccomp notification (Linux 5.19 or later): %w", err))
	}
	go m.serveSyscalls(listener)
	go m.poll()

	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), SocketEnv+"="+socketPath)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	status, err := supervise(cmd)
	if err != nil {
		return complain(exitNoProgram, "%v", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.violations) > 0 && status == 0 {
		return complain(ExitViolation, "%d violations were not taken; the first is: %s", len(m.violations), m.violations[0])
	}
	return status
}

// hasCapabilities reports whether a thread, or with 0 the caller, has them all.
func hasCapabilities(tid int, capabilities ...int) bool {
	var data [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3, Pid: int32(tid)}, &data[0])
	for _, c := range capabilities {
		if data[c/32].Effective&(1<<(c%32)) == 0 {
			return false
		}
	}
	return err == nil
}
