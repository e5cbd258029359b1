// Package devnode finds and opens the nodes in /dev/infiniband, and says what
// to do about one that cannot be opened.
package devnode

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Dir holds the RDMA device nodes.
const Dir = "/dev/infiniband"

// List returns the device number of each node in Dir, by name.
func List() map[string]uint64 {
	nodes := map[string]uint64{}
	entries, _ := os.ReadDir(Dir) // no directory, no nodes
	for _, entry := range entries {
		if number, ok := numberOf(filepath.Join(Dir, entry.Name())); ok {
			nodes[entry.Name()] = number
		}
	}
	return nodes
}

func numberOf(path string) (uint64, bool) {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFCHR {
		return 0, false
	}
	return st.Rdev, true
}

// Find returns the path of the node that the kernel calls name. A container
// may have been given it under another name, so the number decides.
func Find(name string, number uint64) string {
	usual := filepath.Join(Dir, name)
	if n, ok := numberOf(usual); ok && n == number {
		return usual
	}
	for other, n := range List() {
		if n == number {
			return filepath.Join(Dir, other)
		}
	}
	return usual
}

// Open opens a node close-on-exec. Unless number is zero, a node with another
// device number counts as missing.
func Open(path string, number uint64) (int, error) {
	if n, ok := numberOf(path); ok && number != 0 && n != number {
		return -1, missing(path+" is another device's node", path, number)
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	switch err {
	case nil:
		if _, ok := numberOf(path); ok {
			return fd, nil
		}
		_ = unix.Close(fd)
		return -1, missing(path+" is not a character device", path, number)
	case unix.ENOENT:
		return -1, missing(path, path, number)
	case unix.EACCES, unix.EPERM:
		return -1, notPermitted(path, err)
	}
	return -1, &fs.PathError{Op: "open", Path: path, Err: err}
}

func missing(what, path string, number uint64) error {
	remedy := fmt.Sprintf("pass it into the container with `--device %s`", path)
	if number != 0 {
		remedy += fmt.Sprintf(", or make it with `mknod %s c %d %d`", path, unix.Major(number), unix.Minor(number))
	}
	return fmt.Errorf("%s: %w; %s", what, unix.ENOENT, remedy)
}

func notPermitted(path string, err error) error {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil {
		return fmt.Errorf("%s: %w; let uid %d search %s", path, err, os.Geteuid(), Dir)
	}
	remedy := fmt.Sprintf("run `chmod 666 %s` on the host, or join the node's group", path)
	if err == unix.EPERM {
		remedy = fmt.Sprintf("the device cgroup forbids it: pass it with `--device %s`, not as a volume", path)
	}
	return fmt.Errorf("%s (mode %04o, owner %d:%d) as uid %d: %w; %s",
		path, st.Mode&0o7777, st.Uid, st.Gid, os.Geteuid(), err, remedy)
}
