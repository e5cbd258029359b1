package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// These tests play one end themselves, as another program or a faulty one.

// dialed starts a client against the test's own listener.
func dialed(t *testing.T, m cmtest.Manager, line string) (*instance, *cmtest.Host, cmtest.Request) {
	t.Helper()
	host := m.NewHost(t)
	client := embed(t, "--json --cm "+m.Name+" "+host.Address+" "+line)
	req, err := host.Listener.Next(cmtest.Context(t))
	require.NoError(t, err)
	return client, host, req
}

func accept(t *testing.T, req cmtest.Request, reply []byte) *rc.Endpoint {
	t.Helper()
	ep, err := req.Accept(cmtest.Context(t), reply, &rc.Config{MaxMessage: 8 << 10})
	require.NoError(t, err)
	t.Cleanup(func() { ep.Close() })
	return ep
}

// echo sends count messages back, and corrupts the one numbered corrupt.
func echo(t *testing.T, ep *rc.Endpoint, count, corrupt int) {
	t.Helper()
	ctx, buf := cmtest.Context(t), make([]byte, ep.Info().MaxMessage)
	for i := range count {
		n, err := ep.Recv(ctx, buf)
		require.NoError(t, err)
		if i == corrupt {
			buf[n-1] ^= 0x10
		}
		if err := ep.Send(ctx, buf[:n]); i != corrupt { // the client may disconnect first
			require.NoError(t, err)
		}
	}
}

// dial connects to a server that has just been started.
func dial(t *testing.T, m cmtest.Manager, server *instance, privateData []byte) (*rc.Endpoint, error) {
	t.Helper()
	address := strings.TrimSpace(strings.Replace(server.target(), " -p ", ":", 1))
	ep, err := m.NewHost(t).Dial(cmtest.Context(t), address, privateData, nil)
	if err == nil {
		t.Cleanup(func() { ep.Close() })
	}
	return ep, err
}

func (p *instance) fails(messages ...string) {
	p.t.Helper()
	r := decode[result](p.exits(exitFailure, messages...))
	assert.False(p.t, r.Verified)
	assert.NotEmpty(p.t, r.Error)
}

func TestClientWorksAgainstAPlainEcho(t *testing.T) {
	eachManager(t, func(t *testing.T, m cmtest.Manager) {
		client, _, req := dialed(t, m, "-n 5")
		want := plan{size: 64, iters: 5, depth: 1, timeout: 120e9}.encode()
		require.GreaterOrEqual(t, len(req.PrivateData()), len(want))
		assert.Equal(t, want, req.PrivateData()[:len(want)])
		echo(t, accept(t, req, req.PrivateData()), 5, -1)
		client.verified(5)
	})
}

func TestForeignClientGetsAPlainEcho(t *testing.T) {
	eachManager(t, func(t *testing.T, m cmtest.Manager) {
		server := embed(t, serving(t)+"--cm "+m.Name)
		ep, err := dial(t, m, server, []byte("someone else"))
		require.NoError(t, err)
		ctx, buf := cmtest.Context(t), make([]byte, 4096)
		for _, message := range []string{"hello", "", strings.Repeat("x", 4096)} {
			require.NoError(t, ep.Send(ctx, []byte(message)))
			n, err := ep.Recv(ctx, buf)
			require.NoError(t, err)
			assert.Equal(t, message, string(buf[:n]))
		}
		embed(t, "--json --cm "+m.Name+server.target()).fails("it is busy")
		require.NoError(t, ep.Close())
		server.exits(exitOK, "a plain echo, 3 messages")
	})
}

func TestPlainEchoCannotServeOtherModes(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	client, _, req := dialed(t, cmtest.SCM, "--op read")
	accept(t, req, nil)
	client.fails("not scm-pingpong, so it cannot serve RC read")
}

func TestClientCatchesACorruptEcho(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	for line, message := range map[string]string{"": "iteration 3: byte 63 ", "-s 8K": "iteration 3: byte 8191 "} {
		client, _, req := dialed(t, cmtest.SCM, line)
		echo(t, accept(t, req, nil), 4, 3)
		client.fails("corrupt payload in " + message)
	}
}

func TestClientCatchesACorruptReadOrAtomic(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	table := newPattern(64).table
	table[64+2*wordSize] ^= 1
	for line, memory := range map[string][]byte{
		"--op read": table, "--op read --bw": table, "--op atomic": binary.NativeEndian.AppendUint64(nil, counterStart+1),
	} {
		client, host, req := dialed(t, cmtest.SCM, line)
		grant, err := rc.Share(host.PD(), memory, rc.RemoteRead|rc.RemoteAtomic)
		require.NoError(t, err)
		accept(t, req, acceptData{memory: grant.Remote()}.encode())
		client.fails("corrupt payload in iteration")
		require.NoError(t, grant.Revoke())
	}
}

func TestServerCatchesACorruptSendOrWrite(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	device.Require(t)
	for _, line := range []string{"--bw", "--op write", "--bw --op write -n 5000", "--bw --stream -n 5000"} {
		o, err := parseArgs(strings.Fields(patient + "--self " + line))
		require.NoError(t, err)
		if !o.plan.bandwidth {
			o.plan.iters = 10
		}
		c := newClient(o)
		c.pattern.table[64+2*wordSize] ^= 1
		err = c.runSelf(cmtest.Context(t), o)
		assert.ErrorIs(t, err, errServerFault, line)
		assert.ErrorContains(t, err, "the server reports: corrupt payload in iteration 3: byte 56 ", line)
	}
}

func TestLostLateAndCorruptDatagrams(t *testing.T) {
	device.Logic(t)
	const iters = 6
	for name, c := range map[string]struct {
		replies    [iters][]int // what each datagram is answered with; a negative number is corrupted
		lost, late int
		failure    string
	}{
		"lost":       {replies: [iters][]int{{0}, {}, {2}, {3}, {4}, {}}, lost: 2},
		"late":       {replies: [iters][]int{{0}, {}, {1, 2}, {3}, {4}, {5}}, late: 1},
		"duplicated": {replies: [iters][]int{{0, 0}, {1}, {0, 2}, {3}, {4}, {5}}},
		"corrupt":    {replies: [iters][]int{{0}, {1}, {-2}}, failure: "corrupt payload"},
		"all lost":   {failure: "all 6 datagrams were lost"},
	} {
		t.Run(name, func(t *testing.T) {
			device.CheckLeaks(t)
			client, host, req := dialed(t, cmtest.SCM, "--ud -n 6")
			u, err := host.NewUD(nil)
			require.NoError(t, err)
			defer u.Close()
			ctx, cancel := context.WithCancel(cmtest.Context(t))
			defer cancel()
			_, err = req.AcceptUD(ctx, u, nil)
			require.NoError(t, err)
			go func() { <-client.ended; cancel() }()
			var seen [iters][64]byte
			for i, replies := range c.replies {
				_, from, err := u.RecvFrom(ctx, seen[i][:])
				for _, j := range replies {
					if j < 0 {
						j = -j
						seen[j][9] ^= 1
					}
					err = errors.Join(err, u.SendTo(ctx, seen[j][:], from))
				}
				if ctx.Err() == nil {
					require.NoError(t, err)
				}
			}
			if c.failure != "" {
				client.fails(c.failure)
				return
			}
			r := client.verified(iters)
			assert.Equal(t, c.lost, r.Lost)
			assert.GreaterOrEqual(t, r.Late, c.late, "load can make more replies late")
		})
	}
}

func TestServerRejectsInvalidPlansAndKeepsListening(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	device.Require(t)
	server := embed(t, serving(t))
	for reason, spoil := range map[string]func(*plan){
		"size 2147483648 is out of range": func(p *plan) { p.size = math.MinInt32 /* sent as 1<<31 */ },
		"differ in transport":             func(p *plan) { p.mode = modeUD },
		"belongs to no run":               func(p *plan) { p.mode = modeMember },
	} {
		p := defaultPlan
		spoil(&p)
		_, err := dial(t, cmtest.SCM, server, p.encode())
		var rejection *scm.RejectError
		require.ErrorAs(t, err, &rejection)
		assert.Contains(t, string(rejection.PrivateData), reason)
	}
	embed(t, "--json -n 1"+server.target()).verified(1)
	server.exits(exitOK, "rejected: size")
}

func TestSilentServerTimesOut(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	embed(t, "--json --timeout 200ms "+cmtest.SCM.NewHost(t).Address).fails("timed out after 200ms")
}

func TestSilentClientTimesOut(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	device.Require(t)
	server := embed(t, serving(t)+"--timeout 100ms")
	ep, err := dial(t, cmtest.SCM, server, defaultPlan.encode())
	server.exits(exitFailure, "nothing came from the peer for 100ms")
	if err == nil { // else the server gave up before Dial had returned
		_, err = ep.Recv(cmtest.Context(t), nil)
	}
	require.Error(t, err)
	assert.NotEqual(t, io.EOF, err)
}

func TestServerThatLeavesEarlyIsAFailure(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	client, _, req := dialed(t, cmtest.SCM, "")
	ep := accept(t, req, nil)
	echo(t, ep, 2, -1)
	require.NoError(t, ep.Close())
	client.fails("closed the connection")
}
