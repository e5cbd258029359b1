package uverbs_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"regexp"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

func (w *world) methods() map[string]func() error {
	all := w.commands()
	maps.Copy(all, w.dataPath())
	return all
}

// closings are the two ways to end a world.
var closings = map[string]func(*world) []io.Closer{
	"each object": (*world).objects,
	"the device":  func(w *world) []io.Closer { return []io.Closer{w.dev} },
}

func TestUseAfterCloseIsAnError(t *testing.T) {
	onRoutes(t, func(outer *rig) {
		for closing, objects := range closings {
			w := newRig(outer.TB, outer.link, outer.dev.CommandRoute()).newWorld()
			for _, object := range objects(w) {
				require.NoError(w, object.Close())
			}
			for name, method := range w.methods() {
				assert.ErrorIs(w, method(), net.ErrClosed, "%s after closing %s", name, closing)
			}
			assert.Equal(w, counts{}, countsOf(w.dev), "the counts")
		}
	}, device.AllowOpenAtClose())
}

type counts struct{ pd, mr, mw, cq, qp, srq, ah, pinned int }

func countsOf(dev *uverbs.Device) counts {
	s := dev.Stats()
	return counts{s.PDs, s.MRs, s.MWs, s.CQs, s.QPs, s.SRQs, s.AHs, int(s.PinnedBytes)}
}

func TestObjectsInUseRefuseToClose(t *testing.T) {
	onRoutes(t, func(r *rig) {
		w := r.newWorld()
		r.register(w.mr.Bytes(), 0) // the same page counts again
		for _, object := range []io.Closer{w.pd, w.cq, w.srq} {
			wantError(r, object.Close(), unix.EBUSY, "close the objects that use it")
		}
		for name, command := range w.commands() {
			assert.NoError(r, command(), name)
		}
		assert.Equal(r, counts{1, 2, 1, 1, 2, 1, 1, 2 * os.Getpagesize()}, countsOf(w.dev), "the counts")

		cq := must(r.dev.NewCQ(1))
		require.NoError(r, cq.Close())
		wantError(r, errOf(r.pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: w.cq, RecvCQ: cq})), net.ErrClosed, "its CQ")
	})
}

func TestClosingTheDeviceFreesAllAndWakesAll(t *testing.T) {
	onRoutes(t, func(r *rig) {
		w := r.newWorld()
		require.NoError(r, w.ud.AttachMulticast(group6.As16(), 0))
		a, _ := r.rc()
		mw := must(r.pd.NewMW(uverbs.MWType2))
		a.bind(mw, mw.RKey(), w.mr, 0)
		a.post(uverbs.SendRequest{SGEs: whole(w.mr)}) // retried for ever
		waiting, listening := waitAside(r.ctx, w.cq, uverbs.WaitAuto), make(chan error)
		go func() { listening <- errOf(r.dev.NextEvent(r.ctx)) }()
		r.awaitSleeper(w.cq)
		require.NoError(r, r.dev.Close())
		require.ErrorIs(r, <-waiting, net.ErrClosed)
		require.ErrorIs(r, <-listening, net.ErrClosed)
	}, device.AllowOpenAtClose())
}

func TestCloseRacesEveryMethod(t *testing.T) {
	onRoutes(t, func(outer *rig) {
		for _, objects := range closings {
			for round := range 8 {
				raceClose(newRig(outer.TB, outer.link, outer.dev.CommandRoute()).newWorld(), objects, int32(round*round*2))
			}
		}
	}, device.AllowOpenAtClose())
}

// wrongState matches the refusals of a QP that is being reset, and of one that
// has failed because its AH or MR was closed under a send.
var wrongState = regexp.MustCompile(`the QP is in|from ERR to`)

// raceClose starts two closers once the methods have been called headStart times.
func raceClose(w *world, objects func(*world) []io.Closer, headStart int32) {
	expected := func(name string, err error, allowed ...error) {
		for _, target := range allowed {
			if errors.Is(err, target) {
				return
			}
		}
		w.Errorf("%s: %v", name, err)
	}
	var wg sync.WaitGroup
	var calls atomic.Int32
	start := make(chan struct{})
	for name, method := range w.methods() {
		wg.Go(func() {
			for range 8 {
				if calls.Add(1) == headStart+1 {
					close(start)
				}
				if err := method(); err == nil || !wrongState.MatchString(err.Error()) {
					expected(name, err, nil, net.ErrClosed, uverbs.ErrQueueFull, context.Canceled)
				}
				runtime.Gosched()
			}
		})
	}
	for range 2 {
		wg.Go(func() {
			<-start
			for _, object := range objects(w) {
				expected("Close", object.Close(), nil, unix.EBUSY) // a constructor may be using it
			}
		})
	}
	wg.Wait()
	assert.Equal(w, counts{}, countsOf(w.dev), "the counts")
}

//go:noinline
func atDepth(frames int, f func() error) error {
	if frames == 0 {
		return f()
	}
	var padding [128]byte
	err := atDepth(frames-1, f)
	runtime.KeepAlive(&padding)
	return err
}

// A command that named stack memory would lose its answer when the stack grew
// between building and sending it, or when the collector shrank it.
func TestCommandsAtEveryStackDepthUnderConstantGC(t *testing.T) {
	onRoutes(t, func(r *rig) {
		w := r.newWorld()
		var collector sync.WaitGroup
		ctx, stop := context.WithCancel(r.ctx)
		defer collector.Wait()
		defer stop()
		collector.Go(func() {
			for ctx.Err() == nil {
				runtime.GC()
			}
		})
		commands := w.commands()
		commands["Open"] = func() error {
			return briefly(uverbs.Open(r.link.Name, &uverbs.Config{CommandRoute: r.dev.CommandRoute()}))
		}
		commands["doorbell and arm"] = func() error {
			if err := w.rc.PostSend(uverbs.SendRequest{Op: uverbs.OpWrite, Flags: uverbs.SendSignaled}); err != nil {
				return err
			}
			return <-waitAside(r.ctx, w.cq, uverbs.WaitSleep)
		}
		for frames := range 20 {
			for name, command := range commands {
				result := make(chan error)
				go func() { result <- atDepth(frames, command) }()
				require.NoError(r, <-result, "%s, %d frames deep", name, frames)
			}
		}
	})
}

func TestDroppedSliceStaysSafe(t *testing.T) {
	onRoutes(t, func(r *rig) {
		const size = 4096
		a, _ := r.rc()
		src := r.source(size)
		addr, key, memory, region := func() (uint64, uint32, weak.Pointer[[size]byte], weak.Pointer[uverbs.MR]) {
			buf := new([size]byte)
			mr := must(r.pd.Register(buf[:], fullAccess))
			return mr.Addr(), mr.RKey(), weak.Make(buf), weak.Make(mr)
		}()
		runtime.GC()
		runtime.GC()
		bystanders := make([][]byte, 64)
		for i := range bystanders {
			bystanders[i] = make([]byte, size)
		}
		a.post(uverbs.SendRequest{Op: uverbs.OpWrite, SGEs: whole(src), RemoteAddr: addr, RKey: key})
		a.expect(uverbs.CompletedWrite)
		for _, b := range bystanders {
			assert.Equal(r, make([]byte, size), b)
		}
		require.NotNil(r, memory.Value(), "registered memory was collected")
		require.NotNil(r, region.Value())
		assert.Equal(r, src.Bytes(), memory.Value()[:])

		require.NoError(r, region.Value().Close())
		r.eventually("the closed MR's memory is collected", func() bool { runtime.GC(); return memory.Value() == nil })
	})
}

func TestOwnMappingsCanBeRegistered(t *testing.T) {
	onRoutes(t, func(r *rig) {
		page := must(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))
		r.Cleanup(func() { require.NoError(r, unix.Munmap(page)) })
		copy(page, "mapped")
		require.NoError(r, unix.Mprotect(page, unix.PROT_READ))
		wantError(r, errOf(r.pd.Register(page, uverbs.AccessLocalWrite)), unix.EFAULT, "read-only")
		a, _ := r.rc()
		mr, dst := r.register(page, uverbs.AccessRemoteRead), r.sink(6)
		a.post(uverbs.SendRequest{Op: uverbs.OpRead, SGEs: whole(dst), RemoteAddr: mr.Addr(), RKey: mr.RKey()})
		a.expect(uverbs.CompletedRead)
		assert.Equal(r, []byte("mapped"), dst.Bytes())
	})
}

func init() {
	device.RegisterRole("descriptors", func(device.Link, []string) error {
		for _, entry := range must(os.ReadDir("/proc/self/fd")) {
			target, _ := os.Readlink("/proc/self/fd/" + entry.Name())
			fmt.Println(target)
		}
		return nil
	})
}

func TestChildrenInheritNoDescriptor(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		list := string(must(io.ReadAll(device.Start(r.TB, "descriptors"))))
		assert.Contains(r, list, "pipe:")
		assert.NotContains(r, list, "infiniband")
		a.sendTo(b, 8)
	})
}
