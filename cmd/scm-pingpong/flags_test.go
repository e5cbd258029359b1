package main

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/uverbs"
)

func TestFlagsAreFrozenAndDocumented(t *testing.T) {
	const want = "p/port d/ib-dev i/ib-port g/gid-idx m/mtu s/size n/iters /duration /op /ud /stream /bw /connections /depth " +
		"/cm /wait e/events /timeout /keep /self /check /full /json v/verbose /version h/help"
	manual, err := os.ReadFile("../../docs/command.md")
	require.NoError(t, err)
	help := embed(t, "--help").exits(exitOK).stdout.String()
	var names []string
	for _, f := range flags {
		names = append(names, f.short+"/"+f.long)
		assert.Contains(t, help, "--"+f.long+" ")
		assert.Contains(t, string(manual), "`--"+f.long)
	}
	assert.Equal(t, want, strings.Join(names, " "))
}

func TestExamplesInTheHelpParse(t *testing.T) {
	examples := strings.Split(helpTail, "\n  scm-pingpong ")[1:]
	require.NotEmpty(t, examples)
	for _, example := range examples {
		line, _, _ := strings.Cut(example, "   ")
		_, err := parseArgs(strings.Fields(line))
		assert.NoError(t, err, line)
	}
}

func TestArgumentsSetOptions(t *testing.T) {
	for line, change := range map[string]func(*options){
		"":                          func(*options) {},
		"db1 -p 7":                  func(o *options) { o.host, o.port = "db1", 7 },
		"--port=7 db1":              func(o *options) { o.host, o.port = "db1", 7 },
		"-p7 -- db1:7":              func(o *options) { o.host, o.port = "db1", 7 },
		"--cm ucm [fe80::1]:7/34/5": func(o *options) { o.host, o.port, o.literal, o.manager = "fe80::1", 7, "/34/5", "ucm" },
		"--cm UCM fd00::1/34":       func(o *options) { o.host, o.literal, o.manager = "fd00::1", "/34", "ucm" },
		"fd00::1":                   func(o *options) { o.host = "fd00::1" },
		"[fd00::1]":                 func(o *options) { o.host = "fd00::1" },
		"[fe80::1%eth0]:7":          func(o *options) { o.host, o.port = "fe80::1%eth0", 7 },
		"-d rxe1 -i 2 -g 0":         func(o *options) { o.device, o.devicePort, o.gidIndex = "rxe1", 2, new(0) },
		"-s 4096 -n 5 -m 512":       func(o *options) { o.plan.size, o.plan.iters, o.plan.mtu = 4096, 5, 512 },
		"-s64K":                     func(o *options) { o.plan.size = 64 << 10 },
		"-size 1MiB":                func(o *options) { o.plan.size = 1 << 20 },
		"--ud -e":                   func(o *options) { o.plan.mode, o.plan.wait = modeUD, uverbs.WaitSleep },
		"--wait poll --cm cma":      func(o *options) { o.plan.wait, o.manager = uverbs.WaitPoll, "cma" },
		"--timeout 1.5":             func(o *options) { o.plan.timeout = 1500 * time.Millisecond },
		"--timeout 2m":              func(o *options) { o.plan.timeout = 2 * time.Minute },
		"--op atomic":               func(o *options) { o.plan.op, o.plan.size = opAtomic, 8 },
		"--cm CMA --op Read -v":     func(o *options) { o.manager, o.plan.op, o.verbose = "cma", opRead, true },
		"--check --full":            func(o *options) { o.check, o.full = true, true },
		"--self --duration 3":       func(o *options) { o.self, o.duration, o.plan.iters = true, 3*time.Second, maxIters },
		"db1 --duration 1m -n 7":    func(o *options) { o.host, o.duration, o.plan.iters = "db1", time.Minute, 7 },
		"--bw":                      func(o *options) { o.plan.bandwidth, o.plan.depth = true, 128 },
		"--bw -s 64k":               func(o *options) { o.plan.bandwidth, o.plan.depth, o.plan.size = true, 32, 64<<10 },
		"--bw --stream":             func(o *options) { o.plan.bandwidth, o.plan.mode = true, modeStream },
		"--connections 9":           func(o *options) { o.plan.mode, o.plan.iters, o.plan.depth = modeConnections, 9, 100 },
		"--connections 9 --depth 2": func(o *options) { o.plan.mode, o.plan.iters, o.plan.depth = modeConnections, 9, 2 },
	} {
		got, err := parseArgs(strings.Fields(line))
		require.NoError(t, err, line)
		want := &options{port: 18515, manager: "scm", plan: plan{size: 64, iters: 1000, depth: 1, timeout: 10 * time.Second}, given: got.given}
		change(want)
		assert.Equal(t, want, got, line)
	}
}

func TestWrongUsageExitsWith2AndNamesTheCause(t *testing.T) {
	for line, cause := range map[string]string{
		"--fast": "unknown flag --fast", "-x": "unknown flag -x", "-=": "unknown flag", "-s": "-s needs a value",
		"--ud=1": "takes no value", "a b": "more than one host", ":7": "names no host", "a:x": "the port of",
		"a:7 -p 8": "two ports", "a -p 0": "the server's port", "-p 65536": "0 to 65535", "-g -1": "--gid-idx",
		"-i 0": "--ib-port", "-n 0": "--iters", "-n many": "--iters", "-m 1500": "256, 512", "-s 0": "a size from 1",
		"-s 1G": "a size from 1", "-s 257M": "a size from 1", "-s 1iK": "a size", "-s 9223372036854775807K": "a size",
		"--op swap": "send, write, read, atomic", "--cm tcp": "scm, cma, ucm", "--wait solicited": "auto, poll, sleep",
		"--timeout 0": "--timeout", "--timeout soon": "--timeout", "--depth 4": "--depth needs",
		"--bw --depth 4097": "1 to 4096", "--bw -s 1M --depth 257": "size times depth",
		"--ud --op read": "--op read does not go", "--ud --bw": "--ud does not go", "--stream --ud": "--ud does not go",
		"--connections 5 -n 5": "does not go with --iters", "--connections 5 -s 8K": "size up to 4096",
		"--self a": "takes no host", "--keep a": "takes no host", "--check a": "takes no host", "--keep --self": "does not go",
		"192.0.2.1:7/34": "only --cm ucm", "--cm ucm /34": "names no host",
		"--full": "--full needs --check", "--duration 5": "--duration needs a host", "a --duration 0": "1ms to 24h",
		"a --connections 5 --duration 1": "does not go with --duration", "--check --duration 1": "does not go with --duration",
	} {
		assert.Empty(t, embed(t, line).exits(2, cause, "--help").stdout.String(), line)
	}
}

func TestVersionComesFromTheLinker(t *testing.T) {
	defer func(old string) { version = old }(version)
	version = "v1.2.3"
	assert.Regexp(t, `^scm-pingpong v1\.2\.3 go`, embed(t, "--version").exits(0).stdout.String())
}
