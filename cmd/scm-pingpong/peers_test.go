package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

// These tests play one end themselves, as another program or a faulty one.

// dialed starts a client against the test's own listener.
func dialed(t *testing.T, m cmtest.Manager, line string) (*instance, *cmtest.Host, cmtest.Request) {
	t.Helper()
	host := m.NewHost(t)
	client := embed(t, "--json --cm "+m.Name+" "+host.Address+" "+line)
	req, err := host.Listener.Next(cmtest.Context(t))
	cmtest.Check(t, err)
	return client, host, req
}

func accept(t *testing.T, req cmtest.Request, reply []byte) *rc.Endpoint {
	t.Helper()
	ep, err := req.Accept(cmtest.Context(t), reply, &rc.Config{MaxMessage: 8 << 10})
	cmtest.Check(t, err)
	t.Cleanup(func() { ep.Close() })
	return ep
}

// echo sends count messages back, and spoils the one numbered spoilt.
func echo(t *testing.T, ep *rc.Endpoint, count, spoilt int) {
	t.Helper()
	ctx, buf := cmtest.Context(t), make([]byte, ep.Info().MaxMessage)
	for i := range count {
		n, err := ep.Recv(ctx, buf)
		cmtest.Check(t, err)
		if i == spoilt {
			buf[n-1] ^= 0x10
		}
		if err := ep.Send(ctx, buf[:n]); i != spoilt { // the client may hang up first
			cmtest.Check(t, err)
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
	if r := decode[result](p.exits(exitFailure, messages...)); r.Verified || r.Error == "" {
		p.fatalf("the JSON does not tell of the failure")
	}
}

func TestClientWorksAgainstAPlainEcho(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		client, _, req := dialed(t, m, "-n 5")
		want := plan{size: 64, iters: 5, depth: 1, timeout: 120e9}.encode()
		if !bytes.HasPrefix(req.PrivateData(), want) {
			t.Errorf("the private data is %x, not %x", req.PrivateData(), want)
		}
		echo(t, accept(t, req, req.PrivateData()), 5, -1)
		client.verified(5)
	})
}

func TestForeignClientGetsAPlainEcho(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		rxe.Require(t)
		server := embed(t, "-p 0 --cm "+m.Name)
		ep, err := dial(t, m, server, []byte("someone else"))
		cmtest.Check(t, err)
		ctx, buf := cmtest.Context(t), make([]byte, 4096)
		for _, message := range []string{"hello", "", strings.Repeat("x", 4096)} {
			cmtest.Check(t, ep.Send(ctx, []byte(message)))
			if n, err := ep.Recv(ctx, buf); err != nil || string(buf[:n]) != message {
				t.Fatalf("the echo of %d bytes has %d: %v", len(message), n, err)
			}
		}
		embed(t, "--json --cm "+m.Name+server.target()).fails("it is busy")
		cmtest.Check(t, ep.Close())
		server.exits(exitOK, "a plain echo, 3 messages")
	})
}

func TestPlainEchoCannotServeOtherModes(t *testing.T) {
	rxe.CheckLeaks(t)
	client, _, req := dialed(t, cmtest.SCM, "--op read")
	accept(t, req, nil)
	client.fails("not scm-pingpong, so it cannot serve RC read")
}

func TestClientCatchesACorruptEcho(t *testing.T) {
	rxe.CheckLeaks(t)
	for line, message := range map[string]string{"": "iteration 3: byte 63 ", "-s 8K": "iteration 3: byte 8191 "} {
		client, _, req := dialed(t, cmtest.SCM, line)
		echo(t, accept(t, req, nil), 4, 3)
		client.fails("corrupt payload in " + message)
	}
}

func TestClientCatchesACorruptReadOrAtomic(t *testing.T) {
	rxe.CheckLeaks(t)
	table := newPattern(64).table
	table[64+2*wordSize] ^= 1
	for line, memory := range map[string][]byte{
		"--op read": table, "--op read --bw": table, "--op atomic": binary.NativeEndian.AppendUint64(nil, counterStart+1),
	} {
		client, host, req := dialed(t, cmtest.SCM, line)
		grant, err := rc.Share(host.PD(), memory, rc.RemoteRead|rc.RemoteAtomic)
		cmtest.Check(t, err)
		accept(t, req, welcome{memory: grant.Remote()}.encode())
		client.fails("corrupt payload in iteration")
		cmtest.Check(t, grant.Revoke())
	}
}

func TestServerCatchesACorruptSendOrWrite(t *testing.T) {
	rxe.CheckLeaks(t)
	rxe.Require(t)
	for _, line := range []string{"--bw", "--op write", "--bw --op write -n 5000", "--bw --stream -n 5000"} {
		o, err := parseArgs(strings.Fields(patient + "--self " + line))
		cmtest.Check(t, err)
		if !o.plan.bandwidth {
			o.plan.iters = 10
		}
		c := newClient(o.plan)
		c.pattern.table[64+2*wordSize] ^= 1
		err = c.runSelf(cmtest.Context(t), o)
		if fault, _ := errors.AsType[serverFault](err); !strings.Contains(string(fault), "corrupt payload in iteration 3: byte 56 ") {
			t.Errorf("%s: the client is not told: %v", line, err)
		}
	}
}

func TestDatagramsThatGoAstray(t *testing.T) {
	const iters = 6
	for name, c := range map[string]struct {
		replies    [iters][]int // what each datagram is answered with; a negative number is spoilt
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
			rxe.CheckLeaks(t)
			client, host, req := dialed(t, cmtest.SCM, "--ud -n 6")
			u, err := host.NewUD(nil)
			cmtest.Check(t, err)
			defer u.Close()
			ctx, cancel := context.WithCancel(cmtest.Context(t))
			defer cancel()
			_, err = req.AcceptUD(ctx, u, nil)
			cmtest.Check(t, err)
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
					cmtest.Check(t, err)
				}
			}
			if c.failure != "" {
				client.fails(c.failure)
			} else if r := client.verified(iters); r.Lost != c.lost || r.Late < c.late { // load can make more late
				client.fatalf("want %d lost and %d late", c.lost, c.late)
			}
		})
	}
}

func TestServerRejectsAbsurdChoicesAndWaitsOn(t *testing.T) {
	rxe.CheckLeaks(t)
	rxe.Require(t)
	server := embed(t, "-p 0")
	for reason, spoil := range map[string]func(*plan){
		"size 2147483648 is out of range": func(p *plan) { p.size = 1 << 31 },
		"differ in transport":             func(p *plan) { p.mode = modeUD },
		"belongs to no run":               func(p *plan) { p.mode = modeMember },
	} {
		p := defaultPlan
		spoil(&p)
		_, err := dial(t, cmtest.SCM, server, p.encode())
		if rejection, ok := errors.AsType[*scm.RejectError](err); !ok || !strings.Contains(string(rejection.PrivateData), reason) {
			t.Errorf("want a rejection with %q, and got %v", reason, err)
		}
	}
	embed(t, "--json -n 1"+server.target()).verified(1)
	server.exits(exitOK, "rejected: size")
}

func TestSilentServerTimesOut(t *testing.T) {
	rxe.CheckLeaks(t)
	embed(t, "--json --timeout 200ms "+cmtest.SCM.NewHost(t).Address).fails("timed out after 200ms")
}

func TestSilentClientTimesOut(t *testing.T) {
	rxe.CheckLeaks(t)
	rxe.Require(t)
	server := embed(t, "-p 0 --timeout 100ms")
	ep, err := dial(t, cmtest.SCM, server, defaultPlan.encode())
	server.exits(exitFailure, "nothing came from the peer for 100ms")
	if err == nil { // else the server gave up before Dial had returned
		_, err = ep.Recv(cmtest.Context(t), nil)
	}
	if err == nil || err == io.EOF {
		t.Errorf("the client sees %v, and not a failure", err)
	}
}

func TestServerThatLeavesEarlyIsAFailure(t *testing.T) {
	rxe.CheckLeaks(t)
	client, _, req := dialed(t, cmtest.SCM, "")
	ep := accept(t, req, nil)
	echo(t, ep, 2, -1)
	cmtest.Check(t, ep.Close())
	client.fails("closed the connection")
}
