package main

import (
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestOneServerServesEveryMode(t *testing.T) {
	device.Logic(t)
	eachManager(t, func(t *testing.T, m cmtest.Manager) {
		server := embed(t, serving(t)+"--keep --cm "+m.Name)
		for _, c := range []struct {
			line        string
			iters, size int
			kind, log   string
		}{
			{"-n 10 -s 1 --wait poll", 10, 1, "rc send latency", "RC send, 10 x 1 bytes"},
			{"-n 3 -s 100K -e", 3, 100 << 10, "rc send latency", "RC send, 3 x 102400 bytes"},
			{"-n 10 --ud -s 1024", 10, 1024, "ud send latency", "UD send, 10 x 1024 bytes"},
			{"-n 10 --op write -s 13", 10, 13, "rc write latency", "RC write, 10 x 13 bytes"},
			{"-n 10 --op read -s 5000", 10, 5000, "rc read latency", "RC read, 5000 bytes"},
			{"-n 10 --op atomic", 10, 8, "rc atomic latency", "RC atomic, 8 bytes"},
			{"-n 301 --bw", 301, 64, "rc send bandwidth", "RC send bandwidth, 301 x 64 bytes"},
			{"-n 301 --bw --op write --depth 7", 301, 64, "rc write bandwidth", "RC write bandwidth, 301 x 64 bytes"},
			{"-n 9 --bw --op read -s 16K --depth 4", 9, 16 << 10, "rc read bandwidth", "RC read bandwidth, 16384 bytes"},
			{"-n 150 --bw --op atomic", 150, 8, "rc atomic bandwidth", "RC atomic bandwidth, 8 bytes"},
			{"-n 2 --stream -s 200K", 2, 200 << 10, "rc send stream-latency", "RC stream, 2 x 204800 bytes"},
			{"-n 5 --stream --bw -s 64K", 5, 64 << 10, "rc send stream-bandwidth", "RC stream bandwidth, 5 x 65536 bytes"},
			{"--connections 12 --depth 5", 12, 64, "rc send connections", "RC connections, 12 x 64 bytes"},
		} {
			client := embed(t, "--json --cm "+m.Name+server.target()+c.line)
			r := client.verified(c.iters)
			assert.Equal(t, c.kind, r.Transport+" "+r.Op+" "+r.Mode)
			assert.Equal(t, c.size, r.Size, c.line)
			assert.Equal(t, m.Name, r.CM)
			assert.Zero(t, r.Lost, c.line)
			assert.Equal(t, float64(c.iters), math.Round((r.Messages+r.Connections)*r.Seconds), c.line)
			assert.Equal(t, r.Messages*float64(c.size), r.Bytes, c.line)
			server.awaits(&server.stderr, "served "+c.log)
		}
		server.interrupt()
		server.exits(exitOK)
	})
}

func TestUCMTakesTheAddressThatItsServerPrints(t *testing.T) {
	device.OneKernel(t, "it is about the command")
	device.CheckLeaks(t)
	forms := map[string]string{device.Require(t).Name: `[\d.]+:\d+/\d+`}
	if device.OnModel() {
		forms["mlx5_1"] = `\[fe80:\S+\]:\d+/\d+/\d+` // InfiniBand
	}
	for name, form := range forms {
		server := embed(t, "-p 0 --keep --cm ucm -d "+name)
		address := server.awaits(&server.stderr, "listening on ("+form+") ")
		for _, mode := range []string{"", "--ud"} {
			r := embed(t, "--json -n 2 --cm ucm "+address+" "+mode).verified(2)
			assert.Equal(t, name, r.Local.Device)
			assert.Equal(t, address, r.Remote.Address)
		}
		server.interrupt()
		server.exits(exitOK)
	}
	embed(t, "--json --cm ucm 192.0.2.1:7/0x22").fails("the QP number", "in decimal")
}

func TestServerRingIsReused(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	device.Require(t)
	iters := plan{size: 64, depth: 100}.ringSlots() * 3 / 2
	for _, op := range []string{"send", "write"} {
		embed(t, fmt.Sprintf("--self --json --bw --depth 100 -n %d --op %s", iters, op)).verified(iters)
	}
}

func TestTwoProcessesPrintTimesAndExit(t *testing.T) {
	device.Logic(t)
	link := device.Require(t)
	for line, want := range map[string]string{"-m 512": "RC send", "--ud -m 512": "UD send"} {
		server := spawn(t, serving(t)+"--json")
		client := spawn(t, server.target()+"-n 20 "+line).exits(exitOK)
		for _, pattern := range []string{
			"local: .*GID " + link.Addr.String() + ", QPN 0x.*, " + link.Name + ", MTU 512\n", "remote: .*QPN 0x",
			want + ": 20 x 64 bytes in .* s, verified", `min [\d.]+, median [\d.]+, p99 [\d.]+, max [\d.]+ us`,
			"messages/s", `< +\d+[um]?s  #+ +\d+`,
		} {
			client.awaits(&client.stdout, pattern)
		}
		assert.Equal(t, 20, decode[served](server.exits(exitOK, "served "+want)).Iters)
		assert.Empty(t, client.stderr.String())
	}
}

// keys lists a JSON value's keys, with those of the objects within it.
func keys(prefix string, value any) (all []string) {
	switch value := value.(type) {
	case []any:
		return keys(prefix, value[0])
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			all = append(append(all, prefix+key), keys(prefix+key+".", value[key])...)
		}
	}
	return all
}

func TestJSONKeysAreFrozen(t *testing.T) {
	device.OneKernel(t, "it makes four runs")
	device.CheckLeaks(t)
	link := device.Require(t)
	const ends = "late local local.address local.device local.gid local.mtu local.qpn lost mode "
	const rest = "op remote remote.address remote.gid remote.qpn rtt_us rtt_us.max rtt_us.mean rtt_us.min rtt_us.p50 " +
		"rtt_us.p99 seconds size transport verified wait"
	const check = "devices driver name node node.accessible node.mode node.owner node.path ports ports.gids " +
		"ports.gids.chosen ports.gids.gid ports.gids.index ports.gids.interface ports.gids.type ports.link_layer " +
		"ports.max_mtu ports.mtu ports.port ports.state ports.transfers ports.transfers.cm ports.transfers.rtt_us " +
		"ports.transfers.transport ports.transfers.verified ports.usable usable memlock memlock.bytes memlock.exempt " +
		"rdma_cm rdma_cm.accessible rdma_cm.mode rdma_cm.owner rdma_cm.path usable"
	cases := map[string]string{
		"--self -n 1": "bytes_per_sec cm depth interrupted iters " + ends + "msgs_per_sec " + rest,
		"--self --connections 1": "cm connect_us connect_us.max connect_us.mean connect_us.min connect_us.p50 " +
			"connect_us.p99 conns_per_sec depth interrupted iters " + ends + rest,
		"--check": check,
	}
	if device.OnModel() { // which has firmware, and no rdma_cm
		cases["--check"] = strings.NewReplacer("driver", "driver firmware", "rdma_cm.mode rdma_cm.owner", "rdma_cm.error").Replace(check)
	} else {
		cases["--self --cm cma --connections 1"] = cases["--self --connections 1"]
	}
	for line, want := range cases {
		p := embed(t, "--json -d "+link.Name+" "+line).exits(exitOK)
		object := decode[map[string]any](p)
		delete(object, "port_errors") // the device may have repeated a packet
		assert.Equal(t, want, strings.ReplaceAll(strings.Join(keys("", object), " "), "devices.", ""), line)
	}
}

func TestDurationEndsARun(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	device.Require(t)
	for _, line := range []string{"", "--ud", "--stream", "--stream --bw", "--op atomic", "--bw", "--bw --op write"} {
		p := embed(t, "--self --json --duration 30ms "+line)
		r := decode[result](p.exits(exitOK))
		p.verified(r.Iters)
		assert.GreaterOrEqual(t, r.Seconds, 0.03, line)
	}
	embed(t, "--self --json --duration 1h -n 3").verified(3)
}

func TestVerbosePrintsTheLog(t *testing.T) {
	eachManager(t, func(t *testing.T, m cmtest.Manager) {
		p := embed(t, "--self --json -n 1 -v --cm "+m.Name)
		p.verified(1)
		assert.Regexp(t, "level=DEBUG .*device="+device.Require(t).Name, p.stderr.String())
	})
}

// The count covers both ends. A wait that sleeps may allocate in the runtime.
func TestLoopsDoNotAllocate(t *testing.T) {
	device.Logic(t)
	link := device.Require(t)
	const iters = 200
	for _, line := range []string{"", "--ud", "--op write", "--op read --bw", "--bw", "--stream"} {
		allocations := func(n int) int {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			embed(t, fmt.Sprintf("--self -d %s -n %d %s", link.Name, n, line)).exits(exitOK)
			runtime.ReadMemStats(&after)
			return int(after.Mallocs - before.Mallocs)
		}
		few, many := allocations(1), allocations(1+iters)
		assert.Less(t, many-few, iters, "the allocations of %d more iterations of %q", iters, line)
	}
}
