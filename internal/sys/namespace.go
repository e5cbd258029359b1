package sys

import "os"

// InInitialNetwork reports whether this process is known to be in the host's first network
// namespace, which alone has this setting.
func InInitialNetwork() bool {
	_, err := os.Stat("/proc/sys/net/core/netdev_max_backlog")
	return err == nil
}
