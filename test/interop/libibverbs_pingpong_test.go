package interop_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os/exec"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

const ibvIterations = 100

func TestLibibverbsPingPong(t *testing.T) {
	for _, c := range []struct {
		program string
		kind    uverbs.QPType
		qps     int
	}{
		{"ibv_rc_pingpong", uverbs.RC, 1},
		{"ibv_ud_pingpong", uverbs.UD, 1},
		{"ibv_srq_pingpong", uverbs.RC, 4},
	} {
		for _, role := range []string{"server", "client"} {
			t.Run(c.program+"/Go as "+role, func(t *testing.T) {
				link := device.Require(t)
				program := requireProgram(t, c.program, "ibverbs-utils")
				device.CheckLeaks(t)
				newIBVPeer(t, link, c.kind, c.qps).playAgainst(program, link, role == "server")
			})
		}
	}
}

func (p *ibvPeer) playAgainst(program string, link device.Link, server bool) {
	ctx, cancel := context.WithTimeout(p.t.Context(), time.Minute)
	defer cancel()
	deadline, _ := ctx.Deadline()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(p.t, err)
	defer listener.Close()
	require.NoError(p.t, listener.SetDeadline(deadline))

	cmd := exec.CommandContext(ctx, program, "-e", "-d", link.Name, "-g", strconv.Itoa(p.gid.Index),
		"-p", strconv.Itoa(listener.Addr().(*net.TCPAddr).Port), "-s", strconv.Itoa(ibvMessageSize), "-n", strconv.Itoa(ibvIterations))
	if p.srq != nil {
		cmd.Args = append(cmd.Args, "-q", strconv.Itoa(len(p.qps)))
	}
	if server {
		cmd.Args = append(cmd.Args, "127.0.0.1")
	} else {
		require.NoError(p.t, listener.Close()) // it has only found a free port
	}
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	require.NoError(p.t, cmd.Start())
	wait := sync.OnceValue(cmd.Wait)
	defer func() {
		cancel()
		if err := wait(); p.t.Failed() {
			p.t.Logf("%s: %v\n%s", cmd, err, &output)
		}
	}()

	var conn net.Conn
	if server {
		conn, err = listener.Accept()
	} else {
		for conn, err = net.Dial("tcp", listener.Addr().String()); err != nil && ctx.Err() == nil; {
			time.Sleep(20 * time.Millisecond)
			conn, err = net.Dial("tcp", listener.Addr().String())
		}
	}
	require.NoError(p.t, err)
	defer conn.Close()
	require.NoError(p.t, conn.SetDeadline(deadline))
	p.exchange(conn, server)
	p.rally(ctx, server)

	require.NoError(p.t, wait())
	for _, want := range []string{
		fmt.Sprintf("remote address: LID 0x0000, QPN 0x%06x, PSN 0x%06x", p.qps[0].Number(), p.psn),
		fmt.Sprintf("\n%d iters in", ibvIterations),
	} {
		assert.Contains(p.t, output.String(), want)
	}
}

// rally checks the bytes in both directions: the programs send from the buffer
// that they receive into, and so echo. As a client one opens on every QP.
func (p *ibvPeer) rally(ctx context.Context, server bool) {
	echoes := ibvIterations
	if server {
		echoes -= len(p.qps)
		p.receive(ctx, len(p.qps))
	}
	message := make([]byte, ibvMessageSize)
	for i := range ibvIterations {
		_, _ = rand.Read(message)
		index := i % len(p.qps)
		p.send(ctx, index, message)
		if i >= echoes {
			continue
		}
		got, qpn := p.receive(ctx, 1)
		require.True(p.t, bytes.Equal(got, message), "echo %d starts %.16x on QP %d, want %.16x on QP %d", i, got, qpn, message, p.qps[index].Number())
		require.Equal(p.t, p.qps[index].Number(), qpn)
	}
}
