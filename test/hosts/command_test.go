package hosts_test

import (
	"bufio"
	"encoding/json"
	"io"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func expectStatus(t *testing.T, r result, status int, words ...string) {
	t.Helper()
	t.Logf("%s%s", r.stdout, r.stderr)
	assert.Equal(t, status, r.status)
	expectWords(t, r.stdout+r.stderr, words...)
}

func expectCheckFails(t *testing.T, b *box, words ...string) {
	t.Helper()
	expectStatus(t, b.run(command, "--check"), 1, append(words, "FAULT")...)
}

func TestTheCommandRunsBetweenTwoBareContainers(t *testing.T) {
	server, client := newBox(t, asNobody, inNetns), newBox(t, asNobody, inNetns)
	server.atNetns(func() error {
		return addInterface(&netlink.Veth{
			LinkAttrs: netlink.LinkAttrs{Name: "eth0", TxQLen: -1}, PeerName: "eth0", PeerNamespace: netlink.NsFd(client.netns.Fd()),
		}, containerAddr)
	})
	client.atNetns(func() error { return configure(dummy("eth0"), netip.MustParseAddr("10.72.0.3")) })

	serving := server.command(command, "--keep")
	log, err := serving.StderrPipe()
	require.NoError(t, err)
	server.start(serving)
	defer func() {
		require.NoError(t, serving.Process.Signal(unix.SIGKILL))
		rest, _ := io.ReadAll(log)
		t.Logf("the server: %v\n%s", serving.Wait(), rest)
	}()
	line, err := bufio.NewReader(log).ReadString('\n')
	require.NoError(t, err)
	expectWords(t, line, "listening on")

	for transport, flags := range map[string][]string{"rc": nil, "ud": {"--ud"}} {
		r := client.run(command, append(flags, "--json", "-n", "20", containerAddr.String())...)
		var got struct {
			Transport string
			Iters     int
			Verified  bool
		}
		require.Zero(t, r.status, "%+v", r)
		require.NoError(t, json.Unmarshal([]byte(r.stdout), &got))
		assert.Equal(t, transport, got.Transport)
		assert.Equal(t, 20, got.Iters)
		assert.True(t, got.Verified, transport)
	}
}

func TestCheckInAContainer(t *testing.T) {
	sameOnEveryKernel(t)
	for _, c := range []struct {
		name     string
		fittings []fitting
		status   int
		words    []string
	}{
		{"with some nodes", []fitting{withSomeNodes}, 0, []string{
			"rxe0: driver rxe", "`--device " + node + "`", "mode 0600", "`chmod 666 ", "(chosen)",
			"loopback RC by scm: ok", "loopback UD by scm: ok",
		}},
		{"without memlock", []fitting{asNobody, withMemlock(0)}, 1, []string{"RLIMIT_MEMLOCK is 0 bytes", "--ulimit memlock=-1"}},
		{"without the ioctl", []fitting{refusing(refusal{ioctl: unix.EPERM})}, 1, []string{"allow the ioctl or mount /sys"}},
		{"without netlink", []fitting{refusing(refusal{anyNetlink: unix.EPERM})}, 0, []string{"usable: uverbs0"}},
		{"without lo", []fitting{inEmptyNetns}, 1, []string{"`ip link set lo up`"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			expectStatus(t, newBox(t, c.fittings...).run(command, "--check"), c.status, c.words...)
		})
	}
}

func TestChecksFixesMendAContainer(t *testing.T) {
	sameOnEveryKernel(t)
	b := newBox(t, asNobody, withoutNodes)
	follow := func(word string) {
		r := b.run(command, "--check")
		expectStatus(t, r, 1)
		fault := regexp.MustCompile("FAULT: .*").FindString(r.stdout)
		shell(t, strings.ReplaceAll(remedy(t, fault, word), nodes, b.root+nodes))
	}
	follow("mknod")
	withNodeMode(0o600, 0)(b)
	follow("chmod")
	expectStatus(t, b.run(command, "--check"), 0, "usable: rxe0")
}
