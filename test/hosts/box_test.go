package hosts_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	nodes  = "/dev/infiniband"
	nobody = 65534
	// memory is a tmpfs that allows devices and programs.
	memory = "/dev/shm"
)

// A box is what a container engine would make: a root that holds one static
// program and the nodes of links, and whatever limits a test adds.
type box struct {
	t     *testing.T
	root  string
	links []rxe.Link // the shared link, then those of addLink
	attr  syscall.SysProcAttr

	netns   *os.File
	refused refusal
	memlock *uint64
}

// A fitting changes a box before its program starts.
type fitting func(*box)

func newEmptyBox(t *testing.T) *box {
	t.Helper()
	root, err := os.MkdirTemp(memory, "box")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(root)) })
	require.NoError(t, os.Chmod(root, 0o755))
	return &box{t: t, root: root, attr: syscall.SysProcAttr{Chroot: root}}
}

// newBox returns a box that has the shared link's node, and the fittings.
func newBox(t *testing.T, fittings ...fitting) *box {
	t.Helper()
	link := rxe.RequireGuest(t)
	b := newEmptyBox(t)
	b.links = []rxe.Link{link}
	require.NoError(t, os.MkdirAll(b.root+nodes, 0o755))
	b.pass(link, "")
	for _, fit := range fittings {
		fit(b)
	}
	return b
}

// nodeOf returns the path of a link's node outside any box.
func nodeOf(t *testing.T, link rxe.Link) string {
	t.Helper()
	devices, err := uverbs.Devices()
	require.NoError(t, err)
	for _, d := range devices {
		if d.Name == link.Name {
			return d.Node
		}
	}
	t.Fatalf("%s is not among %v", link.Name, devices)
	return ""
}

// pass gives the box a link's node, at path or else at its usual one.
func (b *box) pass(link rxe.Link, path string) {
	b.t.Helper()
	node := nodeOf(b.t, link)
	b.copyNode(node, cmp.Or(path, node))
}

func (b *box) copyNode(node, path string) {
	b.t.Helper()
	var st unix.Stat_t
	require.NoError(b.t, unix.Stat(node, &st))
	require.NoError(b.t, unix.Mknod(b.root+path, unix.S_IFCHR, int(st.Rdev)))
	require.NoError(b.t, os.Chmod(b.root+path, 0o666))
}

// addLink adds a link to the machine, and does not pass its node.
func (b *box) addLink(config *rxe.LinkConfig) *rxe.ExtraLink {
	link := rxe.NewLink(b.t, config)
	b.links = append(b.links, link.Link)
	return link
}

func (b *box) mount(source, dir, kind string, flags uintptr) {
	b.t.Helper()
	require.NoError(b.t, os.MkdirAll(b.root+dir, 0o755))
	require.NoError(b.t, unix.Mount(source, b.root+dir, kind, flags, ""))
	b.t.Cleanup(func() { require.NoError(b.t, unix.Unmount(b.root+dir, unix.MNT_DETACH)) })
}

func withSysfs(b *box) { b.mount("/sys", "/sys", "", unix.MS_BIND) }

// asNobody starts the program as a user without capabilities or groups.
func asNobody(b *box) { b.attr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody} }

func withMemlock(limit uint64) fitting { return func(b *box) { b.memlock = &limit } }

func withoutNodes(b *box) { require.NoError(b.t, os.RemoveAll(b.root+"/dev")) }

// install links a program into the root. The guest reads each from the host once.
func (b *box) install(program string) {
	b.t.Helper()
	kept := filepath.Join(memory, program)
	if _, err := os.Stat(kept); err != nil {
		data, err := os.ReadFile(filepath.Join(os.Getenv(programsEnv), program))
		require.NoError(b.t, err)
		require.NoError(b.t, os.WriteFile(kept, data, 0o755))
	}
	if err := os.Link(kept, filepath.Join(b.root, program)); !os.IsExist(err) {
		require.NoError(b.t, err)
	}
}

// command prepares a program for start.
func (b *box) command(program string, args ...string) *exec.Cmd {
	b.t.Helper()
	b.install(program)
	links, err := json.Marshal(b.links)
	require.NoError(b.t, err)
	cmd := exec.CommandContext(cmtest.Context(b.t), "/"+program, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = "/", []string{boxedEnv + "=" + string(links)}, &b.attr
	return cmd
}

// start forks from a thread that has the box's namespace and filter, for the
// child to inherit.
func (b *box) start(cmd *exec.Cmd) {
	b.t.Helper()
	if b.memlock != nil {
		var ours unix.Rlimit
		require.NoError(b.t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &ours))
		require.NoError(b.t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: *b.memlock, Max: ours.Max}))
		defer func() { require.NoError(b.t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &ours)) }()
	}
	b.atNetns(func() error {
		if err := b.refused.install(); err != nil {
			return err
		}
		return cmd.Start()
	})
}

// onSpareThread runs f on a thread that ends with it.
func onSpareThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			done <- f()
			return
		}
		// The main thread never ends. Holding it makes the next try take another.
		defer runtime.UnlockOSThread()
		done <- onSpareThread(f)
	}()
	return <-done
}

// A result is how a program ended.
type result struct {
	status         int
	stdout, stderr string
}

func (b *box) run(program string, args ...string) result {
	b.t.Helper()
	var stdout, stderr bytes.Buffer
	cmd := b.command(program, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	b.start(cmd)
	_ = cmd.Wait() // the status says it all
	return result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// inBox runs body in a box, by running the calling test again in there. What the
// test does outside this call therefore happens in both places.
func inBox(t *testing.T, fittings []fitting, body func(t *testing.T, links []rxe.Link)) {
	t.Helper()
	if text := os.Getenv(boxedEnv); text != "" {
		var links []rxe.Link
		require.NoError(t, json.Unmarshal([]byte(text), &links))
		body(t, links)
		return
	}
	only := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	r := newBox(t, fittings...).run(testProgram, "-test.v", "-test.run", only)
	assert.Zero(t, r.status, "the test's status in its box")
	assert.True(t, strings.Contains(r.stdout, "--- PASS: "+t.Name()+" "), "the test passed in its box")
	for line := range strings.Lines(r.stdout + r.stderr) {
		if text := strings.TrimSpace(line); !strings.HasPrefix(text, "===") && !strings.HasPrefix(text, "---") && text != "PASS" {
			_, _ = t.Output().Write([]byte(text + "\n"))
		}
	}
}

// A situation is a box, and what must hold in it.
type situation struct {
	name     string
	fittings []fitting
	body     func(t *testing.T, links []rxe.Link)
}

// sameOnEveryKernel marks a test whose boxes differ in files, users or filters.
func sameOnEveryKernel(t *testing.T) {
	t.Helper()
	device.OneKernel(t, "the kernel's version has no part in what a box lacks")
}

func runSituations(t *testing.T, situations []situation) {
	for _, s := range situations {
		t.Run(s.name, func(t *testing.T) { inBox(t, s.fittings, s.body) })
	}
}

// shell runs a script outside any box.
func shell(t *testing.T, script string) {
	t.Helper()
	out, err := exec.Command("/bin/sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin\n"+script).CombinedOutput()
	require.NoError(t, err, "%s: %v\n%s", script, err, out)
}
