package mlx5_test

import (
	"runtime"
	"runtime/debug"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

// dataPath returns a function that posts every operation and both kinds of receive,
// arms the CQ, and polls until all have completed.
func (l *loopback) dataPath() func() error {
	cq := l.newCQ(32)
	srq, err := l.pd.NewSRQ(nil)
	require.NoError(l.t, err)
	mw, err := l.pd.NewMW(uverbs.MWType2)
	require.NoError(l.t, err)
	ah, err := l.pd.NewAH(l.path)
	require.NoError(l.t, err)
	connected, datagram := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{}), l.newQP(uverbs.UD, cq, srq, uverbs.QPCaps{})

	receive := uverbs.RecvRequest{SGEs: l.sges(1024, 128)}
	bind := &uverbs.Bind{MW: mw, MR: l.mr, Length: 8, Access: uverbs.AccessRemoteRead, Key: mw.RKey(), NewKey: mw.RKey()}
	var batch []uverbs.SendRequest
	for op := range uverbs.OpBindMW {
		batch = append(batch, uverbs.SendRequest{Op: op, SGEs: l.sges(64, 8), RemoteAddr: l.mr.Addr(), RKey: l.mr.RKey()})
	}
	batch = append(batch, uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: bind},
		uverbs.SendRequest{Op: uverbs.OpLocalInvalidate, RKey: mw.RKey()},
		uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: bind},
		uverbs.SendRequest{Op: uverbs.OpSendInvalidate, RKey: mw.RKey(), Flags: uverbs.SendSignaled})
	lane := verbs.LaneOf(cq)
	return func() error {
		lane.Lock()
		lane.Notify(func() {})
		lane.Unlock()
		var onStack [8]byte
		for _, err := range [...]error{
			connected.PostRecv(receive, receive, receive, receive),
			srq.PostRecv(receive),
			connected.PostSend(batch...),
			datagram.PostSend(uverbs.SendRequest{Flags: uverbs.SendSignaled, Inline: onStack[:], AH: ah, QPN: datagram.Number()}),
		} {
			if err != nil {
				return err
			}
		}
		for left := 7; left > 0; {
			var found [4]uverbs.Completion
			n, err := cq.Poll(found[:])
			if err != nil {
				return err
			}
			for _, c := range found[:n] {
				if c.Status != uverbs.StatusSuccess {
					return c.Status
				}
			}
			left -= n
		}
		return nil
	}
}

func TestPostingPollingAndArmingAllocateNothing(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	round := newLoopback(t).dataPath()
	var failure error
	allocations := testing.AllocsPerRun(20, func() {
		if err := round(); err != nil {
			failure = err
		}
	})
	require.NoError(t, failure)
	assert.Zero(t, allocations)
}

// forbidSystemCalls kills the process at the calling thread's next system call,
// except for those with which Go's runtime preempts a thread, parks it and gets memory.
func forbidSystemCalls() error {
	allow := bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}
	program := []bpf.Instruction{bpf.LoadAbsolute{Off: 0, Size: 4}}
	for _, number := range []uint32{
		unix.SYS_FUTEX, unix.SYS_SCHED_YIELD, unix.SYS_NANOSLEEP, unix.SYS_RT_SIGRETURN, unix.SYS_CLOCK_GETTIME,
		unix.SYS_MMAP, unix.SYS_MADVISE,
	} {
		program = append(program, bpf.JumpIf{Cond: bpf.JumpEqual, Val: number, SkipFalse: 1}, allow)
	}
	// It wakes the network poller with a write of 8 bytes. A command is longer.
	const thirdArgument = 32
	raw, err := bpf.Assemble(append(program,
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.SYS_WRITE, SkipFalse: 3},
		bpf.LoadAbsolute{Off: thirdArgument, Size: 4}, bpf.JumpIf{Cond: bpf.JumpEqual, Val: 8, SkipFalse: 1}, allow,
		bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS}))
	if err != nil {
		return err
	}
	err = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	if err != nil {
		return err
	}
	filter := unix.SockFprog{Len: uint16(len(raw)), Filter: (*unix.SockFilter)(unsafe.Pointer(&raw[0]))}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&filter)))
	if errno != 0 {
		return errno
	}
	return nil
}

// The run under the model ends with a command, to show that the filter notices one.
func TestPostingPollingAndArmingMakeNoSystemCall(t *testing.T) {
	const survived = "survived" // 8 bytes, which the filter lets through
	if !model.Inside() {
		t.Parallel()
		cmd := rerun(t, model.Config{})
		output, _ := cmd.CombinedOutput()
		finished(t, cmd, nil, string(output))
		assert.Contains(t, string(output), survived)
		assert.Equal(t, 128+int(unix.SIGSYS), cmd.ProcessState.ExitCode(), string(output))
		return
	}
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
	l := newLoopback(t)
	round := l.dataPath()
	debug.SetGCPercent(-1)
	runtime.GC()
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		err := round() // which grows the stack
		if err == nil {
			err = forbidSystemCalls()
		}
		for i := 0; i < 20 && err == nil; i++ {
			err = round()
		}
		if err == nil {
			_, _ = unix.Write(2, []byte(survived))
			_, err = l.dev.Port(1)
		}
		result <- err
	}()
	t.Fatalf("the filter has not ended the process: %v", <-result)
}
