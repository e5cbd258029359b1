package sys

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
)

// The Go runtime ends the process when the kernel refuses it a mapping, so the
// library leaves mappingReserve of vm.max_map_count unused, or a quarter of a small limit.
const mappingReserve = 2048

// spareMappings is how many mappings may be made before the process's are counted
// again, which takes about a microsecond for each.
var spareMappings struct {
	sync.Mutex
	n int
}

// reserveMapping must come before each mapping of this package. It allows any where /proc is missing.
func reserveMapping() error {
	spareMappings.Lock()
	defer spareMappings.Unlock()
	if spareMappings.n == 0 {
		setting, _ := os.ReadFile("/proc/sys/vm/max_map_count")
		maps, _ := os.ReadFile("/proc/self/maps")
		spareMappings.n = mappingReserve
		if limit, err := strconv.Atoi(string(bytes.TrimSpace(setting))); err == nil {
			used, reserve := bytes.Count(maps, []byte{'\n'}), min(mappingReserve, limit/4)
			// The program may map too meanwhile, so half of the reserve bounds a step.
			spareMappings.n = max(0, min(limit-reserve-used, reserve/2))
			if spareMappings.n == 0 {
				return fmt.Errorf("%w: the process has %d memory mappings, and the last %d of vm.max_map_count (%d) "+
					"are left to the Go runtime; raise it with `sysctl vm.max_map_count`", ENOMEM, used, reserve, limit)
			}
		}
	}
	spareMappings.n--
	return nil
}

func returnMapping() {
	spareMappings.Lock()
	defer spareMappings.Unlock()
	spareMappings.n = min(spareMappings.n+1, mappingReserve/2)
}

// ErrFileBacked is the cause of an EFAULT for a shared, writable mapping of a file.
var ErrFileBacked = errors.New("the kernel does not let a device write to file-backed memory")

// ExplainFault says what the process's memory map shows about a range that could
// not be pinned, for the device to write to or only to read. It returns nil if
// that shows no cause.
func ExplainFault(address, length uint64, write bool) error {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return nil
	}
	return explainFault(string(maps), address, address+length, write)
}

func explainFault(maps string, next, limit uint64, write bool) (cause error) {
	for line := range strings.Lines(maps) {
		var start, end, offset uint64
		var mode string
		if _, err := fmt.Sscanf(line, "%x-%x %4s %x", &start, &end, &mode, &offset); err != nil || len(mode) != 4 || end <= next {
			continue
		}
		if start > next {
			break
		}
		_, path, isFile := strings.Cut(strings.TrimSpace(line), " /")
		file, _ := os.Stat("/" + path) // a directory if there is no path, and nil for a deleted file
		// Such memory has a path, but the kernel never writes it back to a disk.
		for _, inMemory := range []string{"dev/zero", "dev/shm/", "memfd:", "SYSV", "anon_hugepage"} {
			isFile = isFile && !strings.HasPrefix(path, inMemory)
		}
		readable, writable, shared := mode[0] == 'r', mode[1] == 'w', mode[3] == 's'
		switch {
		case !readable && !writable:
			return fmt.Errorf("the memory at %#x is mapped with no access", next)
		case write && !writable:
			return fmt.Errorf("the memory at %#x is read-only, and was to be registered for writing", next)
		case isFile && file != nil && file.Mode()&os.ModeDevice != 0:
			cause = fmt.Errorf("it is a mapping of the device %q; where the kernel cannot pin such memory, register a dma-buf of it", "/"+path)
		case file != nil && file.Mode().IsRegular() && (offset+min(end, limit)-start-1)&^uint64(os.Getpagesize()-1) >= uint64(file.Size()):
			return fmt.Errorf("it is a mapping of %q, and reaches past the end of that file's %d bytes", "/"+path, file.Size())
		// Not every kernel and file system refuses these two, so a later hole comes first.
		case write && shared && isFile:
			cause = fmt.Errorf("it is a shared mapping of %q, and %w; use anonymous memory, a memfd or a file on "+
				"tmpfs or hugetlbfs, or map the file read-only", "/"+path, ErrFileBacked)
		case shared && !writable:
			cause = errors.New("it is a read-only shared mapping, which older kernels cannot pin; map it with MAP_PRIVATE")
		}
		if next = end; next >= limit {
			return cause
		}
	}
	return fmt.Errorf("the memory at %#x is not mapped", next)
}

// MemlockShortage returns an error with the figures and the remedy if pinning need
// more bytes, in whole pages, would pass RLIMIT_MEMLOCK. known is what the caller
// knows to be pinned, which counts where /proc is missing.
func MemlockShortage(need, known int64) error {
	limit, binds := MemlockLimit()
	if !binds {
		return nil
	}
	pinned := max(pinnedBytes(), known)
	if uint64(pinned+need) <= limit {
		return nil
	}
	return fmt.Errorf("RLIMIT_MEMLOCK is %d bytes, this needs %d in whole pages, and %d are pinned already; "+
		"raise the limit with `ulimit -l` or systemd's LimitMEMLOCK= on a host, or with `--ulimit memlock=-1` "+
		"or CAP_IPC_LOCK in a container", limit, need, pinned)
}

// MemoryShortage returns an error with the figures if need is more than half of the memory that the
// host and the process's cgroups allow, and that it has not pinned yet.
func MemoryShortage(need int64) error {
	limit, source := PhysicalMemory(), "the host has"
	for dir := range cgroups {
		text, _ := os.ReadFile(dir + "/memory.max")
		if most, err := strconv.ParseUint(string(bytes.TrimSpace(text)), 10, 64); err == nil && most < limit {
			limit, source = most, dir+"/memory.max allows"
		}
	}
	if pinned := pinnedBytes(); uint64(2*need+pinned) > limit {
		return fmt.Errorf("%s %d bytes, %d are pinned already, and the limit is half of the rest", source, limit, pinned)
	}
	return nil
}

// pinnedBytes returns the kernel's count for this process, or zero where /proc is missing.
func pinnedBytes() int64 {
	status, _ := os.ReadFile("/proc/self/status")
	_, value, _ := strings.Cut(string(status), "\nVmPin:")
	var kilobytes int64
	_, _ = fmt.Sscan(value, &kilobytes)
	return kilobytes << 10
}
