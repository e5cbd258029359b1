package interop_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// The role becomes the command in its arguments, which so has a cgroup of its own.
func init() {
	device.RegisterRole("exec", func(_ device.Link, args []string) error {
		path, err := exec.LookPath(args[0])
		if err != nil {
			return err
		}
		return syscall.Exec(path, args, os.Environ())
	})
}

// startUDAPL runs a command, which settings of the form NAME=value may precede.
// uDAPL's providers are named after the managers that they talk to.
func startUDAPL(t *testing.T, command ...string) *device.Process {
	t.Helper()
	link, conf := device.Require(t), filepath.Join(t.TempDir(), "dat.conf")
	const line = "%s u2.0 nonthreadsafe default %s dapl.2.0 \"%s\" \"\"\n"
	providers := fmt.Sprintf(line+line, "scm", "libdaploscm.so.2", link.Name+" 1", "cma", "libdaplofa.so.2", link.Netdev+" 0")
	require.NoError(t, os.WriteFile(conf, []byte(providers), 0o600))
	return device.Start(t, "exec", append([]string{"env", "DAT_OVERRIDE=" + conf, "DAPL_SCM_NETDEV=" + link.Netdev}, command...)...)
}

// scmPortOffset is what uDAPL's scm provider adds to a qualifier to get a port.
const scmPortOffset = 1000

func qualifierAddress(m cmtest.Manager, link device.Link, qualifier int) string {
	if m.Name == cmtest.SCM.Name {
		qualifier += scmPortOffset
	}
	return netip.AddrPortFrom(link.Addr, uint16(qualifier)).String()
}

// openForUDAPL opens an scm adapter that can dial uDAPL.
func openForUDAPL(t *testing.T) *scm.Adapter {
	t.Helper()
	a, err := scm.Open(device.Require(t).Name, &scm.Config{GIDIndex: new(0)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	return a
}

func checkDisconnected(ctx context.Context, t *testing.T, ep *rc.Endpoint) {
	t.Helper()
	_, err := ep.Recv(ctx, nil)
	require.Same(t, io.EOF, err)
	require.NoError(t, ep.Close())
}

// A dtest is one of uDAPL's own test programs, running.
type dtest struct {
	t       *testing.T
	process *device.Process
	output  strings.Builder
}

func startDtest(t *testing.T, name string, m cmtest.Manager, args ...string) *dtest {
	t.Helper()
	command := []string{requireProgram(t, "stdbuf", "coreutils"), "-oL", requireProgram(t, name, "dapl2-utils"), "-P", m.Name}
	d := &dtest{t: t, process: startUDAPL(t, append(command, args...)...)}
	t.Cleanup(func() {
		if t.Failed() {
			d.process.Kill()
			_, _ = io.Copy(&d.output, d.process)
			t.Logf("%s printed:\n%s", name, &d.output)
		}
	})
	return d
}

// await reads the program's output up to a line with text.
func (d *dtest) await(text string) {
	d.t.Helper()
	for line := ""; !strings.Contains(line, text); d.output.WriteString(line + "\n") {
		line = d.process.ReadLine()
	}
}

// checkEnd waits for the program, which must have printed each text and no error.
func (d *dtest) checkEnd(texts ...string) {
	d.t.Helper()
	status := d.process.Wait()
	_, err := io.Copy(&d.output, d.process)
	require.NoError(d.t, err)
	assert.Zero(d.t, status)
	assert.Empty(d.t, d.process.Stderr())
	assert.NotContains(d.t, d.output.String(), "ERR")
	for _, text := range texts {
		assert.Contains(d.t, d.output.String(), text)
	}
}

// Before they connect, a dtest server tells its client its address and provider
// over TCP. dtestx's client answers in kind.
const (
	dtestPort        = 15828
	dtestAddressSize = 128
)

var dtestPortInUse sync.Mutex

func dtestAddress(link device.Link, m cmtest.Manager) []byte {
	text := make([]byte, dtestAddressSize)
	copy(text, fmt.Sprintf("0000:00000000:00000000:%08x:%s", binary.NativeEndian.Uint32(link.Addr.AsSlice()), m.Name))
	return text
}

func checkDtestAddress(t *testing.T, conn net.Conn, want []byte) {
	t.Helper()
	got := make([]byte, dtestAddressSize)
	_, err := io.ReadFull(conn, got)
	require.NoError(t, err)
	text := want[:bytes.IndexByte(want, 0)+1]
	require.True(t, bytes.HasPrefix(got, text), "the program's address is %q, want %q", got, text)
}

// startDtestServer starts a program as the server, and takes its address.
func startDtestServer(t *testing.T, name string, m cmtest.Manager, args ...string) *dtest {
	t.Helper()
	dtestPortInUse.Lock()
	defer dtestPortInUse.Unlock()
	link, d := device.Require(t), startDtest(t, name, m, append(args, "-s")...)
	d.await("waiting")
	var conn net.Conn
	cmtest.Eventually(t, name+" listens", func() bool {
		var err error
		conn, err = net.Dial("tcp", netip.AddrPortFrom(link.Addr, dtestPort).String())
		return err == nil
	})
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(cmtest.Patience)))
	checkDtestAddress(t, conn, dtestAddress(link, m))
	if name == "dtestx" {
		_, err := conn.Write(dtestAddress(link, m))
		require.NoError(t, err)
	}
	return d
}

// startDtestClient starts a program as the client, and tells it our address.
func startDtestClient(t *testing.T, name string, m cmtest.Manager, args ...string) *dtest {
	t.Helper()
	dtestPortInUse.Lock()
	defer dtestPortInUse.Unlock()
	link := device.Require(t)
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(link.Addr, dtestPort)))
	require.NoError(t, err)
	defer l.Close()
	require.NoError(t, l.SetDeadline(time.Now().Add(cmtest.Patience)))
	d := startDtest(t, name, m, append(args, "-h", link.Addr.String())...)
	conn, err := l.Accept()
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(cmtest.Patience)))
	_, err = conn.Write(dtestAddress(link, m))
	require.NoError(t, err)
	if name == "dtestx" {
		checkDtestAddress(t, conn, dtestAddress(link, m))
	}
	return d
}

// counting returns n bytes that count up from first.
func counting(first byte, n int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = first + byte(i%251)
	}
	return data
}

func checkBytes(t *testing.T, what string, got, want []byte) {
	t.Helper()
	require.True(t, bytes.Equal(got, want), "%s is %x, want %x", what, got, want)
}
