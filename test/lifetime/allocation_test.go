package lifetime

import (
	"fmt"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// rig has its peer in another process, which the limits do not touch.
type rig struct {
	manager cmtest.Manager
	host    *cmtest.Host
	side    cmtest.Side
	agent   *cmtest.Agent
}

func newRig(t *testing.T, m cmtest.Manager) rig {
	h := newHost(t, m)
	return rig{m, h, cmtest.NewSide(t, h), m.StartAgent(t)}
}

type attempt func() (io.Closer, error)

// operation is a call that allocates.
type operation struct {
	name string
	// The least that it takes of each resource, so that a limit that does not
	// bite fails the test.
	contexts, objects, descriptors int
	// prepare does what must come before the limit.
	prepare func(*testing.T, rig) attempt
}

var operations = []operation{
	{"Open", 1, 1, 4, func(_ *testing.T, r rig) attempt {
		return func() (io.Closer, error) { return r.manager.Open(r.host.Link.Name, patient) }
	}},
	{"Listen", 0, 0, 0, func(_ *testing.T, r rig) attempt {
		return func() (io.Closer, error) { return r.host.Listen(cmtest.AnyPort(r.host.Link.Addr)) }
	}},
	{"ListenStream", 0, 5, 0, func(_ *testing.T, r rig) attempt {
		return func() (io.Closer, error) { return r.host.ListenStream(cmtest.AnyPort(r.host.Link.Addr), nil) }
	}},
	{"NewUD", 0, 3, 0, func(_ *testing.T, r rig) attempt {
		return func() (io.Closer, error) { return r.host.NewUD(nil) }
	}},
	{"Dial", 0, 3, 0, dialing(cmtest.RC)},
	{"DialUD", 0, 1, 0, dialing(cmtest.UD)},
	{"DialStream", 0, 5, 0, dialing(cmtest.Stream)},
	{"Accept", 0, 3, 0, accepting(cmtest.RC)},
	{"AcceptUD", 0, 1, 0, accepting(cmtest.UD)},
	{"DialPrivatePD", 0, 4, 0, func(t *testing.T, r rig) attempt {
		return func() (io.Closer, error) {
			return r.host.Dial(cmtest.Context(t), r.agent.Address(cmtest.RC), nil, &rc.Config{PrivatePD: true})
		}
	}},
}

func dialing(transport cmtest.Transport) func(*testing.T, rig) attempt {
	return func(t *testing.T, r rig) attempt {
		return func() (io.Closer, error) {
			return r.side.Call(cmtest.Context(t), transport, r.agent.Address(transport), nil)
		}
	}
}

func accepting(transport cmtest.Transport) func(*testing.T, rig) attempt {
	return func(t *testing.T, r rig) attempt {
		ctx := cmtest.Context(t)
		r.agent.Call(t, transport, r.host.Address)
		req, err := r.host.Listener.Next(ctx)
		require.NoError(t, err)
		return func() (io.Closer, error) {
			line, err := r.side.Answer(ctx, req)
			told := r.agent.ReadLine()
			if err == nil {
				assert.Equal(t, "<nil>", told, "the dialer's error")
			} else {
				assert.Contains(t, told, "rejected", "the dialer's error, when the answer gave: %v", err)
			}
			return line, err
		}
	}
}

// shortage is a resource that can run out.
type shortage struct {
	name  string
	limit func(t testing.TB, device string, n int) (lift func())
	needs func(operation) int
	errno syscall.Errno
	says  string
}

var shortages = []shortage{
	{"contexts", cmtest.LimitContexts, func(op operation) int { return op.contexts }, syscall.EAGAIN, "rdma.max"},
	{"objects", cmtest.LimitObjects, func(op operation) int { return op.objects }, syscall.EAGAIN, "rdma.max"},
	{
		"descriptors", func(t testing.TB, _ string, n int) func() { return cmtest.LimitDescriptors(t, n) },
		func(op operation) int { return op.descriptors }, syscall.EMFILE, "too many open files",
	},
}

func TestEveryAllocationCanFail(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		device.RequireIsolated(t)
		r := newRig(t, m)
		for _, s := range shortages {
			for _, op := range operations {
				// The model has no limit on contexts.
				if s.name != "contexts" || op.contexts > 0 && !device.OnModel() {
					t.Run(s.name+"/"+op.name, func(t *testing.T) { r.starve(t, s, op) })
				}
			}
		}
	})
}

// starve runs op with room for 0, 1, 2 and so on, until that is enough.
func (r rig) starve(t *testing.T, s shortage, op operation) {
	room := 0
	for ; !t.Failed(); room++ {
		var err error
		t.Run(fmt.Sprint("room=", room), func(t *testing.T) {
			device.CheckLeaks(t)
			try := op.prepare(t, r)
			lift := s.limit(t, r.host.Link.Name, room)
			var made io.Closer
			made, err = try()
			lift()
			if err != nil {
				assert.ErrorIs(t, err, s.errno)
				assert.ErrorContains(t, err, s.says)
				made, err := op.prepare(t, r)()
				require.NoError(t, err)
				useAndClose(t, made)
				return
			}
			useAndClose(t, made)
		})
		if err == nil {
			break
		}
	}
	assert.GreaterOrEqual(t, room, s.needs(op))
	t.Logf("%d allocations failed in turn", room)
}

func useAndClose(t *testing.T, made io.Closer) {
	t.Helper()
	if line, ok := made.(cmtest.Line); ok {
		require.NoError(t, line.Ping())
	}
	require.NoError(t, made.Close())
}

func TestStreamListenerOutlivesEveryFailedAllocation(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		link := device.RequireIsolated(t)
		var book cmtest.Logbook
		h, agent := m.NewHostOn(t, link, link.Addr, cmtest.Options{Logger: book.Logger()}), m.StartAgent(t)
		l, err := h.ListenStream(cmtest.AnyPort(link.Addr), nil)
		require.NoError(t, err)
		h.CacheAH(t)     // without it no refusal can be sent
		const needed = 5 // a PD, two MRs, a CQ and a QP
		for room := range needed {
			t.Run(fmt.Sprint("room=", room), func(t *testing.T) {
				device.CheckLeaks(t)
				cmtest.LimitObjects(t, link.Name, room)
				agent.Call(t, cmtest.Stream, l.Addr().String())
				assert.Contains(t, agent.ReadLine(), "could not make an endpoint")
			})
		}
		assert.Equal(t, needed, len(book.Find("no endpoint for a stream")), "warnings")
		agent.Call(t, cmtest.Stream, l.Addr().String())
		conn, err := l.Accept()
		require.NoError(t, err)
		useAndClose(t, cmtest.Line{ReadWriteCloser: conn})
	})
}

func TestListenerOutOfDescriptorsNeitherSpinsNorDies(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		ctx, r := cmtest.Context(t), newRig(t, m)
		lift := cmtest.LimitDescriptors(t, 0)
		r.agent.Call(t, cmtest.RC, r.host.Address)
		// A spin never ends, so one quiet stretch after the first is proof.
		const stretch = 300 * time.Millisecond
		time.Sleep(stretch)
		cmtest.Eventually(t, "the process is idle", func() bool {
			before := cmtest.CPUTime(t)
			time.Sleep(stretch)
			return cmtest.CPUTime(t)-before < stretch/4
		})
		lift()
		req, err := r.host.Listener.Next(ctx)
		require.NoError(t, err)
		line, err := r.side.Answer(ctx, req)
		require.NoError(t, err)
		useAndClose(t, line)
	})
}
