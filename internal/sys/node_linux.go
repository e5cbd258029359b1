package sys

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ListNodes returns the device number of each node in NodeDir, by name.
func ListNodes() map[string]uint64 {
	nodes := map[string]uint64{}
	entries, _ := os.ReadDir(NodeDir) // no directory, no nodes
	for _, entry := range entries {
		if number, ok := numberAt(filepath.Join(NodeDir, entry.Name())); ok {
			nodes[entry.Name()] = number
		}
	}
	return nodes
}

func numberAt(path string) (uint64, bool) {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFCHR {
		return 0, false
	}
	return uint64(st.Rdev), true //nolint:unconvert // it has 32 bits on MIPS
}

// NodeNumber returns the device number of a major and a minor number.
func NodeNumber(major, minor uint32) uint64 { return unix.Mkdev(major, minor) }

// FindNode returns the path of the node that the kernel calls name. A container
// may have been given it under another name, so the number decides.
func FindNode(name string, number uint64) string {
	usual := filepath.Join(NodeDir, name)
	if n, ok := numberAt(usual); ok && n == number {
		return usual
	}
	for other, n := range ListNodes() {
		if n == number {
			return filepath.Join(NodeDir, other)
		}
	}
	return usual
}

// OpenNode opens a node close-on-exec. Unless number is zero, a node with another
// device number counts as missing, as does anything that is no character device.
func OpenNode(path string, number uint64) (int, error) {
	var st unix.Stat_t
	err := unix.Stat(path, &st)
	found := uint64(st.Rdev) //nolint:unconvert // it has 32 bits on MIPS
	switch {
	case err == unix.ENOENT, err == unix.ENOTDIR:
		return -1, missingNode(path, "", number)
	case err == unix.EACCES:
		dir := filepath.Dir(path)
		_ = unix.Stat(dir, &st) // if the fault lies higher up, this shows as mode 0000
		return -1, fmt.Errorf("%s: %w: uid %d may not search %s; run `chmod 755 %s`",
			path, err, os.Geteuid(), describeFile(dir, &st), dir)
	case err != nil:
		return -1, &fs.PathError{Op: "stat", Path: path, Err: err}
	case st.Mode&unix.S_IFMT != unix.S_IFCHR:
		return -1, missingNode(path, "is not a character device", number)
	case number != 0 && found != number:
		return -1, missingNode(path, "is the node of "+majorMinor(found)+", not of "+majorMinor(number), number)
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	switch err {
	case nil:
		return fd, nil
	case unix.ENOENT:
		return -1, missingNode(path, "", number)
	case unix.ENXIO:
		return -1, missingNode(path, "is the node of "+majorMinor(found)+", a device that is gone", 0)
	case unix.EACCES, unix.EPERM:
		return -1, fmt.Errorf("%s as uid %d: %w; %s", describeFile(path, &st), os.Geteuid(), err, accessRemedy(path, &st, err))
	}
	return -1, &fs.PathError{Op: "open", Path: path, Err: err}
}

func majorMinor(number uint64) string {
	return fmt.Sprintf("%d:%d", unix.Major(number), unix.Minor(number))
}

func describeFile(path string, st *unix.Stat_t) string {
	return fmt.Sprintf("%s (mode %04o, owner %d:%d)", path, st.Mode&0o7777, st.Uid, st.Gid)
}

// missingNodeError is ENOENT without its text, which is untrue of a wrong file at the path.
type missingNodeError string

func (e missingNodeError) Error() string { return string(e) }
func (missingNodeError) Unwrap() error   { return unix.ENOENT }

// missingNode describes a node that is absent, or else what is at its path.
func missingNode(path, wrongFile string, number uint64) error {
	text := path + " does not exist; "
	if wrongFile != "" {
		text = path + " " + wrongFile + "; remove it, then "
	}
	text += fmt.Sprintf("pass the node into the container with `--device %s`", path)
	if number != 0 {
		var mkdir string
		if _, err := os.Stat(filepath.Dir(path)); err != nil {
			mkdir = "mkdir -p " + filepath.Dir(path) + " && "
		}
		text += fmt.Sprintf(", or make it with `%smknod -m 666 %s c %d %d`", mkdir, path, unix.Major(number), unix.Minor(number))
	}
	return missingNodeError(text)
}

// accessRemedy returns the remedy for a refused open. Four things refuse one, and
// three of them with the same errno.
func accessRemedy(path string, st *unix.Stat_t, err error) string {
	var mount unix.Statfs_t
	switch {
	case err == unix.EPERM:
		return fmt.Sprintf("the kernel says this when the device cgroup forbids the node (pass it with `--device %s`, "+
			"not as a volume), and when `rdma system` is exclusive and the device is in another network namespace", path)
	case unix.Statfs(path, &mount) == nil && mount.Flags&unix.ST_NODEV != 0:
		return fmt.Sprintf("its file system is mounted nodev: remount that with dev, or pass the node with `--device %s`", path)
	case st.Mode&0o666 == 0o666:
		return "the mode allows it, so look for a denial by SELinux, AppArmor or Landlock"
	case st.Mode&0o060 == 0o060:
		return fmt.Sprintf("run `chmod 666 %s` on the host, or join group %d, in a container with `--group-add %[2]d`", path, st.Gid)
	}
	return fmt.Sprintf("run `chmod 666 %s` on the host", path)
}
