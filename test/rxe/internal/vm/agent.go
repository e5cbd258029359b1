package vm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/rxe/internal/remote"
	"github.com/purerdma/purerdma/test/rxe/internal/softroce"
)

const (
	// Cgroups is where a guest mounts cgroup2.
	Cgroups = "/sys/fs/cgroup"

	// init.sh sets these up.
	guestDir = "/.guest"
	agentEnv = "PURERDMA_AGENT"

	busybox  = guestDir + "/busybox"
	toolsDir = guestDir + "/bin"
)

// A side is one of the two guests.
type side string

const (
	mainSide side = "guest"
	peerSide side = "peer"
)

// The program that boots a guest is also its agent, so the two cannot differ in version. It takes
// that part here, before the packages under test are initialised on a machine not yet set up.
func init() {
	if s := side(os.Getenv(agentEnv)); s != "" && Inside() {
		fmt.Fprintln(os.Stderr, "agent:", serve(s))
		os.Exit(1)
	}
}

// Inside reports whether this process runs in a guest.
func Inside() bool {
	_, err := os.Stat(busybox)
	return err == nil
}

func serve(s side) error {
	if err := setUpFiles(); err != nil {
		return err
	}
	if err := setUpKernel(); err != nil {
		return err
	}
	if s == mainSide {
		if err := softroce.Dummy(0).AddDummy(); err != nil {
			return err
		}
	}
	fmt.Println(agentReady)
	port, err := openPort(controlPort)
	for deadline := time.Now().Add(silence); errors.Is(err, os.ErrNotExist) && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
		port, err = openPort(controlPort)
	}
	if err != nil {
		return err
	}
	server := remote.Server{Cgroups: Cgroups, Written: guestDir + "/written"}
	for err == nil {
		err = server.Serve(port)
	}
	return err
}

func setUpFiles() error {
	var uname unix.Utsname
	if err := unix.Uname(&uname); err != nil {
		return err
	}
	links := map[string]string{
		"/sbin/modprobe": busybox, // the host's cannot read the image's index
		"/dev/fd":        "/proc/self/fd",
		"/dev/stdin":     "/proc/self/fd/0",
		"/dev/stdout":    "/proc/self/fd/1",
		"/dev/stderr":    "/proc/self/fd/2",
	}
	if os.Getenv("PURERDMA_FOREIGN") != "" {
		links["/bin/sh"] = busybox
		if err := exec.Command(busybox, "--install", "-s", toolsDir).Run(); err != nil {
			return fmt.Errorf("installing busybox: %w", err)
		}
	}
	for link, target := range links {
		// The host may have something of that name. Nothing here can change the host's copy.
		err := errors.Join(os.MkdirAll(filepath.Dir(link), 0o755), os.RemoveAll(link), os.Symlink(target, link))
		if err != nil {
			return err
		}
	}
	err := errors.Join(
		mount("tmpfs", "/dev/shm", 0),
		mount("devpts", "/dev/pts", 0),
		mount(os.Getenv("PURERDMA_MODULES"), "/lib/modules/"+unix.ByteSliceToString(uname.Release[:]), unix.MS_BIND))
	if err != nil {
		return err
	}
	// Names must resolve or fail at once, whatever the host's own settings are.
	for path, text := range map[string]string{
		"/etc/hosts":       "127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 " + unix.ByteSliceToString(uname.Nodename[:]) + "\n",
		"/etc/resolv.conf": "nameserver 127.0.0.1\n",
	} {
		if err := errors.Join(os.RemoveAll(path), os.WriteFile(path, []byte(text), 0o644)); err != nil {
			return err
		}
	}
	return nil
}

// mount takes a kind of file system as its source, or a directory to bind.
func mount(source, dir string, flags uintptr) error {
	if err := errors.Join(os.MkdirAll(dir, 0o755), unix.Mount(source, dir, source, flags, "")); err != nil {
		return fmt.Errorf("mounting %s: %w", dir, err)
	}
	return nil
}

func setUpKernel() error {
	for path, value := range map[string]string{
		Cgroups + "/cgroup.subtree_control":                    "+rdma",
		"/proc/sys/net/ipv6/conf/default/accept_dad":           "0",
		"/proc/sys/net/ipv6/conf/default/router_solicitations": "0",
		"/proc/sys/net/ipv6/conf/all/keep_addr_on_down":        "1",
		"/proc/sys/vm/max_map_count":                           "1048576", // four rings to a connection
	} {
		if err := os.WriteFile(path, []byte(value), 0); err != nil {
			return err
		}
	}
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
}

// The serial ports' names. The main guest's peerPort leads to the other one's controlPort.
const (
	controlPort = "control"
	peerPort    = "peer"
)

// OpenPeer opens the stream to the second guest's agent, which boots at the first write. The error
// is os.ErrNotExist in a guest that has no peer.
func OpenPeer() (*os.File, error) { return openPort(peerPort) }

func openPort(name string) (*os.File, error) {
	ports, _ := filepath.Glob("/sys/class/virtio-ports/*")
	for _, port := range ports {
		if data, _ := os.ReadFile(port + "/name"); strings.TrimSpace(string(data)) == name {
			return os.OpenFile("/dev/"+filepath.Base(port), os.O_RDWR, 0)
		}
	}
	return nil, fmt.Errorf("serial port %q: %w", name, os.ErrNotExist)
}
