package interop_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os/exec"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// rdmacmRig is the Go end of a run of one of librdmacm's programs.
type rdmacmRig struct {
	*cma.Adapter
	t        *testing.T
	ctx      context.Context
	program  string
	listener *cma.Listener // to be closed if the program is to listen
	host     string
	port     string
}

// newRdmacmRig listens on port, which may be "0".
func newRdmacmRig(t *testing.T, name, port string, ipv6 bool) *rdmacmRig {
	link := cmtest.CMA.Require(t)
	r := &rdmacmRig{t: t, ctx: cmtest.Context(t), program: requireProgram(t, name, "rdmacm-utils"), host: link.Addr.String()}
	if ipv6 {
		r.host = link.Addr6.String()
	}
	device.CheckLeaks(t)
	var err error
	// The program's QP has to take the keep-alive writes too.
	r.Adapter, err = cma.Open(link.Name, &cma.Config{KeepAlive: 20 * time.Millisecond})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	r.listener, err = r.Listen(":" + port)
	require.NoError(t, err)
	r.port = strconv.Itoa(r.listener.Addr().(*net.TCPAddr).Port)
	return r
}

// start runs the program, and returns the function that waits for it to succeed
// and print each of the texts.
func (r *rdmacmRig) start(args ...string) (finish func(texts ...string)) {
	cmd := exec.CommandContext(r.ctx, r.program, args...)
	var output, complaints bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &complaints
	require.NoError(r.t, cmd.Start())
	ctx, giveUp := context.WithCancel(r.ctx)
	r.ctx = ctx
	wait := cmtest.Go(func() (struct{}, error) {
		err := cmd.Wait()
		if err != nil {
			giveUp()
		}
		return struct{}{}, err
	})
	r.t.Cleanup(func() {
		defer giveUp()
		if _, err := wait(); r.t.Failed() {
			r.t.Logf("%s: %v\n%s%s", cmd, err, &output, &complaints)
		}
	})
	return func(texts ...string) {
		r.t.Helper()
		_, err := wait()
		require.NoError(r.t, err)
		for _, text := range texts {
			assert.Contains(r.t, output.String(), text)
		}
	}
}

func (r *rdmacmRig) next() *cma.Request {
	r.t.Helper()
	req, err := r.listener.Next(r.ctx)
	require.NoError(r.t, err)
	return req
}

// dialOnceListening repeats dial while the program is starting.
func dialOnceListening[T any](r *rdmacmRig, dial func(address string) (T, error)) T {
	r.t.Helper()
	for {
		made, err := dial(net.JoinHostPort(r.host, r.port))
		if !errors.Is(err, syscall.ECONNREFUSED) {
			require.NoError(r.t, err)
			return made
		}
		time.Sleep(50 * time.Millisecond)
	}
}
