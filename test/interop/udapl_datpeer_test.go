package interop_test

import (
	"bytes"
	_ "embed"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

//go:embed testdata/datpeer.c
var datpeerSource []byte

func init() {
	buildOnHost("datpeer", func(output string) *exec.Cmd {
		cmd := exec.Command("gcc", "-O1", "-Wall", "-DDAT_EXTENSIONS", "-o", output, "-x", "c", "-", "-ldat2")
		cmd.Stdin = bytes.NewReader(datpeerSource)
		return cmd
	})
}

// A datpeer is testdata/datpeer.c, running on uDAPL's scm provider.
type datpeer struct {
	t *testing.T
	*device.Process
}

func startDatpeer(t *testing.T, settings ...string) datpeer {
	t.Helper()
	device.Require(t)
	requireProgram(t, "gcc", "gcc")
	requireProgram(t, "dtestcm", "dapl2-utils, with libdapl-dev")
	return datpeer{t, startUDAPL(t, append(settings, builtProgram(t, "datpeer"), cmtest.SCM.Name)...)}
}

// do gives a command, and returns the answer.
func (p datpeer) do(format string, args ...any) string {
	p.t.Helper()
	_, err := fmt.Fprintf(p, format+"\n", args...)
	require.NoError(p.t, err)
	return p.ReadLine()
}

// ask gives a command whose answer must have the label, and returns its bytes.
func (p datpeer) ask(command, label string) []byte {
	p.t.Helper()
	got, text, _ := strings.Cut(p.do("%s", command), " ")
	require.Equal(p.t, label, got, "uDAPL's %s is %q, want %q", command, got, label)
	data, err := hex.DecodeString(text)
	require.NoError(p.t, err)
	return data
}

// checkEvent waits for an event that carries want. A dialing uDAPL does not tell
// the length of private data: it reports its whole buffer, with leftovers.
func (p datpeer) checkEvent(label string, want []byte) {
	p.t.Helper()
	got := p.ask("event", label)
	if len(got) == scm.MaxPrivateData {
		got = got[:len(want)]
	}
	checkBytes(p.t, "the private data that uDAPL got", got, want)
}

// listen returns the address to dial.
func (p datpeer) listen() string {
	p.t.Helper()
	const qualifier = 22000
	p.do("listen %d", qualifier)
	return qualifierAddress(cmtest.SCM, device.Require(p.t), qualifier)
}

// connect starts to connect a new endpoint, "rc" or "ud", to a TCP address.
func (p datpeer) connect(kind, address string, privateData []byte) {
	p.t.Helper()
	to, err := netip.ParseAddrPort(address)
	require.NoError(p.t, err)
	p.do("%s", kind)
	p.do("connect %d %v %x", to.Port()-scmPortOffset, to.Addr(), privateData)
}

// checkRequest waits for a request, and makes a new endpoint for it.
func (p datpeer) checkRequest(kind string, privateData []byte) {
	p.t.Helper()
	p.do("%s", kind)
	checkBytes(p.t, "the private data that uDAPL got", p.ask("request", kind), privateData)
}
