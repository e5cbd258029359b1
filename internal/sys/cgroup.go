package sys

import (
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"
)

// FullCgroup returns the rdma.max file and the limit that this process has reached
// on a device, or "" if it sees none. A container sees only its own part of the tree.
func FullCgroup(device string) string {
	own, _ := os.ReadFile("/proc/self/cgroup")
	_, group, _ := strings.Cut(string(own), "0::")
	for group = path.Clean("/" + strings.TrimSpace(group)); ; group = path.Dir(group) {
		dir := path.Join("/sys/fs/cgroup", group)
		limits, used := cgroupValues(dir+"/rdma.max", device), cgroupValues(dir+"/rdma.current", device)
		for name, limit := range limits {
			if used[name] >= limit {
				return fmt.Sprintf("%s=%d in %s/rdma.max", name, limit, dir)
			}
		}
		if group == "/" {
			return ""
		}
	}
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
