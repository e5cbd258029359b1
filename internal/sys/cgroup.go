package sys

import (
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"
)

// cgroups is an iterator over the directories of this process's cgroup and of those above it.
// A container sees only its own part of the tree.
func cgroups(yield func(dir string) bool) {
	own, _ := os.ReadFile("/proc/self/cgroup")
	_, group, _ := strings.Cut(string(own), "0::")
	for group = path.Clean("/" + strings.TrimSpace(group)); yield(path.Join("/sys/fs/cgroup", group)) && group != "/"; {
		group = path.Dir(group)
	}
}

// FullCgroup returns the rdma.max file and the limit that this process has reached
// on a device, or "" if it sees none.
func FullCgroup(device string) string {
	for dir := range cgroups {
		limits, used := cgroupValues(dir+"/rdma.max", device), cgroupValues(dir+"/rdma.current", device)
		for name, limit := range limits {
			if used[name] >= limit {
				return fmt.Sprintf("%s=%d in %s/rdma.max", name, limit, dir)
			}
		}
	}
	return ""
}

// cgroupValues reads a line such as "mlx5_0 hca_handle=2 hca_object=max", and leaves out each "max".
func cgroupValues(file, device string) map[string]int {
	values := map[string]int{}
	text, _ := os.ReadFile(file)
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, device+" "); ok {
			for field := range strings.FieldsSeq(rest) {
				name, value, _ := strings.Cut(field, "=")
				if n, err := strconv.Atoi(value); err == nil {
					values[name] = n
				}
			}
		}
	}
	return values
}
