package model_test

import (
	"bufio"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	scmPortOffset    = 1000 // what uDAPL's scm provider adds to a qualifier to get a TCP port
	datpeerQualifier = 22000
)

// A datpeer is test/interop's uDAPL program on the scm provider, with its defaults. Its source lists the commands.
type datpeer struct {
	t       *testing.T
	address string // where it listens
	stop    func()
	input   io.Writer
	answers *bufio.Reader
}

func startDatpeer(t *testing.T, at place) datpeer {
	t.Helper()
	ip := useUDAPL(t, at)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	cmd := exec.CommandContext(ctx, requireBuilt(t, "datpeer"), "scm")
	var log strings.Builder
	cmd.Stderr = &log
	t.Cleanup(func() {
		cancel()
		_ = cmd.Wait() // it has been killed
		if t.Failed() {
			t.Logf("uDAPL printed:\n%s", &log)
		}
	})
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	p := datpeer{t, net.JoinHostPort(ip, strconv.Itoa(datpeerQualifier+scmPortOffset)), cancel, input, bufio.NewReader(output)}
	p.do("listen %d", datpeerQualifier)
	return p
}

// do gives a command, and returns the label and the bytes of the answer.
func (p datpeer) do(format string, args ...any) (label string, data []byte) {
	p.t.Helper()
	_, err := fmt.Fprintf(p.input, format+"\n", args...)
	require.NoError(p.t, err)
	line, err := p.answers.ReadString('\n')
	require.NoError(p.t, err, "the answer to %q", format)
	label, text, _ := strings.Cut(strings.TrimSpace(line), " ")
	data, err = hex.DecodeString(text)
	require.NoError(p.t, err)
	return label, data
}

// expect gives a command whose answer must have the label.
func (p datpeer) expect(command, want string) []byte {
	p.t.Helper()
	label, data := p.do("%s", command)
	require.Equal(p.t, want, label, "the answer to %q", command)
	return data
}

// connect starts to connect a new endpoint, "rc" or "ud".
func (p datpeer) connect(kind string, listener net.Addr) {
	p.t.Helper()
	to := listener.(*net.TCPAddr)
	p.do("%s", kind)
	p.do("connect %d %v", to.Port-scmPortOffset, to.IP)
}

// accept gives the next request to a new endpoint, "rc" or "ud".
func (p datpeer) accept(kind string) {
	p.t.Helper()
	p.do("%s", kind)
	p.expect("request", kind)
	p.do("accept")
}
