package vm

import (
	"bytes"
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

//go:embed init.sh
var initScript []byte

// bootModules are loaded in this order. With ib_uverbs before rdma_ucm, rdma_cm hears of a
// device's removal before uverbs starts waiting for its users.
var bootModules = []string{
	"virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay",
	"crc32_generic", "ib_uverbs", "rdma_rxe", "rdma_ucm", "dummy",
}

// initramfs builds a guest's first root, uncompressed, in a file that has no name.
func (j *Job) initramfs(s side) (*os.File, error) {
	names := bootModules
	if j.TwoHosts {
		names = append([]string{"virtio_net"}, names...)
	}
	modules, err := j.Image.LoadOrder(names...)
	if err != nil {
		return nil, err
	}
	config := map[string]string{
		"modules": strings.Join(modules, " "), "module_dir": j.Image.Modules(), "agent": j.Agent, "side": string(s),
	}
	if j.Image.Arch != runtime.GOARCH {
		config["foreign"] = "1"
	}
	var script []byte
	for name, value := range config {
		script = fmt.Appendf(script, "%s='%s'\n", name, strings.ReplaceAll(value, "'", `'\''`))
	}

	var archive cpio
	archive.add("init", unix.S_IFREG, initScript)
	archive.add("config", unix.S_IFREG, script)
	// Busybox's shell runs its tools as /proc/self/exe, and /proc is not mounted here.
	archive.add("bin", unix.S_IFDIR, nil)
	archive.add("proc", unix.S_IFDIR, nil)
	archive.add("proc/self", unix.S_IFDIR, nil)
	archive.add("proc/self/exe", unix.S_IFLNK, []byte("/bin/sh"))
	files := map[string]string{"bin/sh": j.Image.Busybox()}
	for _, module := range modules {
		files[module] = filepath.Join(j.Image.Modules(), module)
	}
	for name, path := range files {
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		archive.add(name, unix.S_IFREG, data)
	}
	archive.add("TRAILER!!!", 0, nil)

	fd, err := unix.MemfdCreate("initramfs", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "initramfs")
	if _, err := archive.WriteTo(file); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

// cpio is an archive in the "newc" format.
type cpio struct{ bytes.Buffer }

func (c *cpio) add(name string, kind int, data []byte) {
	c.WriteString("070701")
	// Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
	for _, field := range []int{c.Len(), kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(&c.Buffer, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		c.Write(part)
		c.Write(make([]byte, -c.Len()&3))
	}
}
