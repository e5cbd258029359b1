package connectx

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	verbsIoctl = 0xc0181b01 // RDMA_VERBS_IOCTL

	// The filter cannot tell a device from another file, so it stops each write
	// that has the size of a command.
	smallestCommand, largestCommand = 12, 256
)

// installFilter filters the calling thread and returns the listener.
func installFilter(config Config) (int, error) {
	arch, known := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]
	if !known {
		return 0, fmt.Errorf("the model does not run on %s", runtime.GOARCH)
	}
	type rule = []bpf.Instruction
	allow, notify := bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}, bpf.RetConstant{Val: unix.SECCOMP_RET_USER_NOTIF}
	argument := func(i uint32) bpf.Instruction { return bpf.LoadAbsolute{Off: 16 + 8*i, Size: 4} }
	unless := func(test bpf.JumpTest, value uint32) bpf.Instruction { // runs the next instruction unless the test holds
		return bpf.JumpIf{Cond: test, Val: value, SkipTrue: 1}
	}
	rules := map[uint32]rule{
		unix.SYS_IOCTL: {argument(1), unless(bpf.JumpEqual, verbsIoctl), allow, notify},
		unix.SYS_MMAP:  {argument(3), unless(bpf.JumpBitsSet, unix.MAP_SHARED), allow, unless(bpf.JumpBitsNotSet, unix.MAP_ANONYMOUS), allow, notify},
		unix.SYS_WRITE: {
			argument(0), unless(bpf.JumpGreaterThan, 2), allow,
			argument(2), unless(bpf.JumpBitsNotSet, 3), allow,
			unless(bpf.JumpGreaterOrEqual, smallestCommand), allow, unless(bpf.JumpLessOrEqual, largestCommand), allow, notify,
		},
		// RDMA netlink would list the host's devices.
		unix.SYS_SOCKET: {
			argument(0), unless(bpf.JumpEqual, unix.AF_NETLINK), allow, argument(2), unless(bpf.JumpEqual, unix.NETLINK_RDMA), allow,
			bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)},
		},
	}
	if config.Removable {
		rules[unix.SYS_READ] = rule{argument(2), unless(bpf.JumpNotEqual, completionEventSize), notify, unless(bpf.JumpNotEqual, asyncEventSize), notify, allow}
	}
	program := rule{bpf.LoadAbsolute{Off: 4, Size: 4}, unless(bpf.JumpEqual, arch), allow, bpf.LoadAbsolute{Off: 0, Size: 4}}
	for number, r := range rules {
		program = append(program, bpf.JumpIf{Cond: bpf.JumpEqual, Val: number, SkipFalse: uint8(len(r))})
		program = append(program, r...)
	}
	raw, err := bpf.Assemble(append(program, allow))
	if err != nil {
		return 0, err
	}
	filter := unix.SockFprog{Len: uint16(len(raw)), Filter: (*unix.SockFilter)(unsafe.Pointer(&raw[0]))}
	// Without WAIT_KILLABLE_RECV a signal restarts a command that was carried out.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&filter)))
	if errno != 0 {
		return 0, errno
	}
	// This only makes the hand-over faster, from Linux 6.6 on.
	_ = unix.IoctlSetInt(int(fd), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	return int(fd), nil
}

// A trap is a system call that waits for the model. It begins as struct seccomp_notif.
type trap struct {
	id     uint64
	tid    uint32
	_      uint32
	number int32
	_      uint32
	_      uint64
	args   [6]uint64

	listener int
}

func (t *trap) ioctl(request uintptr, argument unsafe.Pointer) (int, error) {
	for {
		result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(t.listener), request, uintptr(argument))
		if errno == 0 {
			return int(result), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}

// serveSyscalls takes the model's lock only for a call on one of the model's files.
func (m *model) serveSyscalls(listener int) {
	for {
		t := &trap{listener: listener}
		_, err := t.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(t))
		if err == unix.ENOENT {
			continue // a signal interrupted the caller
		} else if err != nil {
			os.Exit(complain(1, "receive a system call: %v", err))
		}
		fd := t.args[0]
		if t.number == unix.SYS_MMAP {
			fd = t.args[4]
		}
		switch file := m.identify(t, int32(fd)).(type) {
		case *eventFile:
			if t.number == unix.SYS_READ && file.exhausted(t) {
				t.reply(0, unix.EIO)
			} else {
				t.proceed()
			}
		case *context:
			m.serveCall(t, file.dev, file)
		case *device:
			m.serveCall(t, file, nil)
		default:
			t.proceed()
		}
	}
}

type inode struct{ dev, number uint64 }

func inodeOf(st *unix.Stat_t) inode { return inode{uint64(st.Dev), st.Ino} }

// identify returns the *context, *eventFile or *device behind the caller's descriptor, or nil.
func (m *model) identify(t *trap, fd int32) any {
	path := fmt.Sprintf("/proc/%d/fd/%d", t.tid, fd)
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil {
		return nil
	}
	if st.Mode&unix.S_IFMT != unix.S_IFCHR {
		file, _ := m.files.Load(inodeOf(&st))
		return file
	}
	target, _ := os.Readlink(path)
	for _, d := range m.devices {
		if target == d.node {
			return d
		}
	}
	return nil
}

// send ignores the error, which means that the caller has been killed.
func (t *trap) send(value int64, errno unix.Errno, flags uint32) {
	response := struct {
		id    uint64
		value int64
		errno int32
		flags uint32
	}{t.id, value, -int32(errno), flags}
	_, _ = t.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&response))
}

func (t *trap) reply(value int64, errno unix.Errno) { t.send(value, errno, 0) }

// proceed lets the real kernel make the call.
func (t *trap) proceed() { t.send(0, 0, unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE) }

// install gives the caller a copy of fd, as the number at, or as a new one if at is negative.
func (t *trap) install(fd, at int) (int, error) {
	request := struct {
		id                            uint64
		flags, source, target, fdFlag uint32
	}{id: t.id, source: uint32(fd), fdFlag: unix.O_CLOEXEC}
	if at >= 0 {
		request.flags, request.target = unix.SECCOMP_ADDFD_FLAG_SETFD, uint32(at)
	}
	return t.ioctl(unix.SECCOMP_IOCTL_NOTIF_ADDFD, unsafe.Pointer(&request))
}

// settle reports whether the caller still waits, and makes sure that only a
// fatal signal can end the wait. A caller begins in an interruptible sleep, and
// older kernels restart its call if the reply comes between a signal and its
// waking. An install that must fail wakes it once, and it sleeps again killably.
func (t *trap) settle() bool {
	_, err := t.install(t.listener, math.MaxInt32)
	return err == unix.EBADF
}
