package rxe

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

const uverbsNodes = sys.NodeDir + "/uverbs"

var contextObjects = []abi.Object{
	abi.ObjectPD, abi.ObjectMR, abi.ObjectMW, abi.ObjectCQ, abi.ObjectQP, abi.ObjectSRQ, abi.ObjectAH,
	abi.ObjectCompChannel, abi.ObjectAsyncEvent,
}

// census is what the process holds at one moment, by a name that is fit for a report.
type census map[string]holding

type holding struct {
	count  int
	detail string
	// single marks a thing that is there or not, so that its count says nothing.
	single bool
	// floating marks a count that is not zero when idle, and so needs an earlier one.
	floating bool
}

func takeCensus() (census, error) {
	c := census{}
	c.addGoroutines()
	err := errors.Join(c.addDescriptors(), c.addRings(), c.addPinned())
	if vm.Inside() && !testenv.UnderModel() {
		err = errors.Join(err, c.addCgroup(), c.addResources())
	}
	return c, err
}

// beyond describes what c holds more of than before did.
func (c census) beyond(before census) (leaks []string) {
	for _, name := range slices.Sorted(maps.Keys(c)) {
		now := c[name]
		switch was, known := before[name]; {
		case now.count <= was.count, now.floating && !known:
		case now.single:
			leaks = append(leaks, name+now.detail)
		default:
			leaks = append(leaks, fmt.Sprintf("%s: %d, was %d%s", name, now.count, was.count, now.detail))
		}
	}
	return leaks
}

func (c census) addDescriptors() error {
	dir, err := os.Open("/proc/self/fd")
	if err != nil {
		return err
	}
	names, err := dir.Readdirnames(0)
	_ = dir.Close()
	for _, name := range names {
		target, err := os.Readlink("/proc/self/fd/" + name)
		if err != nil {
			continue // closed since, as the directory's own is
		}
		c["fd "+name+" ("+target+")"] = holding{count: 1, single: true}
		if fd, err := strconv.Atoi(name); err == nil && strings.HasPrefix(target, uverbsNodes) {
			c.addContext(fd)
		}
	}
	return err
}

func (c census) addContext(fd int) {
	conn := abi.NewConn(fd, abi.ProbeDriver(fd), false)
	for _, kind := range contextObjects {
		handles, err := conn.Handles(kind)
		if err != nil {
			return // a node without a context, or one closed since
		}
		c[fmt.Sprintf("%v in the context of fd %d", kind, fd)] = holding{count: len(handles), detail: ", " + nameHandles(handles)}
	}
}

func nameHandles(handles []abi.Handle) string {
	const most = 16
	if len(handles) > most {
		return fmt.Sprintf("handles %v and more", handles[:most])
	}
	return fmt.Sprintf("handles %v", handles)
}

func (c census) addRings() error {
	text, err := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(text)) {
		if at := strings.Index(line, uverbsNodes); at >= 0 {
			addresses, _, _ := strings.Cut(line, " ")
			c["ring mapping "+addresses+" of "+strings.TrimSpace(line[at:])] = holding{count: 1, single: true}
		}
	}
	return err
}

func (c census) addPinned() error {
	text, err := os.ReadFile("/proc/self/status")
	// A kernel that does not show the line has no RDMA either.
	if _, rest, found := strings.Cut(string(text), "\nVmPin:"); found {
		var kib int
		_, err = fmt.Sscan(rest, &kib)
		c["pinned memory in KiB"] = holding{count: kib}
	}
	return err
}

func (c census) addCgroup() error {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	text, err := os.ReadFile(filepath.Join("/sys/fs/cgroup", strings.TrimSpace(strings.TrimPrefix(string(own), "0::")), "rdma.current"))
	for line := range strings.Lines(string(text)) {
		var device string
		var contexts, objects int
		if _, err := fmt.Sscanf(line, "%s hca_handle=%d hca_object=%d", &device, &contexts, &objects); err != nil {
			return fmt.Errorf("rdma.current has %q: %w", line, err)
		}
		c["contexts of "+device+" charged to the cgroup"] = holding{count: contexts}
		c["objects of "+device+" charged to the cgroup"] = holding{count: objects}
	}
	return err
}

func (c census) addResources() error {
	devices, err := netlink.RdmaResourceList()
	if err != nil {
		return fmt.Errorf("list RDMA resources: %w", err)
	}
	for _, device := range devices {
		for kind, count := range device.RdmaResourceSummaryEntries {
			c[kind+" resources of "+device.Name] = holding{count: int(count), floating: true}
		}
	}
	return nil
}

func (c census) addGoroutines() {
	var stacks string
	for size := 16 << 10; stacks == ""; size *= 8 {
		buf := make([]byte, size)
		if n := runtime.Stack(buf, true); n < size {
			stacks = string(buf[:n])
		}
	}
	for stack := range strings.SplitSeq(stacks, "\n\n") {
		// Other tests wait in goroutines of their own, and package signal keeps one for good.
		if strings.Contains(stack, "\ncreated by testing.") || strings.Contains(stack, "\ncreated by os/signal.") {
			continue
		}
		name, rest, _ := strings.Cut(stack, " [")
		c[name] = holding{count: 1, single: true, detail: " [" + rest}
	}
}
