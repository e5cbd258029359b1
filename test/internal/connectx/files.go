package connectx

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	socketPath    = "/dev/connectx.sock"
	nodeDir       = "/dev/infiniband"
	sysDevices    = "/sys/class/infiniband"
	sysInterfaces = "/sys/class/net"
	sysNodes      = "/sys/class/infiniband_verbs"
)

// nodeSources are bound as the devices' nodes. Libraries insist on a character
// device whose number matches sysfs, and a user namespace cannot make one.
var nodeSources = [...]string{"/dev/full", "/dev/zero", "/dev/null", "/dev/urandom"}

// coverHost hides the host's RDMA devices behind a new /dev and /sys/class.
func coverHost() error {
	err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
	if err != nil {
		return fmt.Errorf("make the mounts private: %w", err)
	}
	old, err := os.Open("/dev")
	if err != nil {
		return err
	}
	defer old.Close()
	for _, dir := range []string{"/dev", "/sys/class"} {
		err = unix.Mount("connectx", dir, "tmpfs", 0, "mode=755")
		if err != nil {
			return fmt.Errorf("mount tmpfs on %s: %w", dir, err)
		}
	}
	for _, name := range []string{"null", "zero", "full", "random", "urandom", "tty", "pts", "shm", "net"} {
		err = bind(fmt.Sprintf("/proc/self/fd/%d/%s", old.Fd(), name), "/dev/"+name)
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"), os.Symlink("fd/0", "/dev/stdin"), os.Symlink("fd/1", "/dev/stdout"),
		os.Symlink("fd/2", "/dev/stderr"), os.Symlink("pts/ptmx", "/dev/ptmx"), os.Mkdir(nodeDir, 0o755),
		writeFiles(sysNodes, map[string]string{"abi_version": "6"}))
}

func bind(source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.Mkdir(target, 0o755)
	} else {
		err = os.WriteFile(target, nil, 0o666)
	}
	if err == nil {
		err = unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
	}
	if err != nil {
		return fmt.Errorf("bind %s: %w", target, err)
	}
	return nil
}

// writeFiles replaces each file in one step, so that no reader finds it empty.
func writeFiles(dir string, files map[string]string) error {
	const scratch = "/sys/class/.new"
	for name, text := range files {
		path := filepath.Join(dir, name)
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(scratch, []byte(text+"\n"), 0o644), os.Rename(scratch, path))
		if err != nil {
			return err
		}
	}
	return nil
}

// publish makes the device's node and its files in sysfs.
func (d *device) publish() error {
	var st unix.Stat_t
	err := errors.Join(bind(nodeSources[d.index], d.node), unix.Stat(d.node, &st))
	if err != nil {
		return err
	}
	d.rdev = uint64(st.Rdev)
	modalias := fmt.Sprintf("pci:v000015B3d%08Xsv000015B3sd00000007bc02sc00i00", d.partID())
	guid := colonHex(be.AppendUint64(nil, d.nodeGUID()))
	err = errors.Join(
		writeFiles(filepath.Join(sysNodes, filepath.Base(d.node)), map[string]string{
			"ibdev": d.name, "abi_version": "1", "device/modalias": modalias,
			"dev": fmt.Sprintf("%d:%d", unix.Major(d.rdev), unix.Minor(d.rdev)),
		}),
		writeFiles(filepath.Join(sysDevices, d.name), map[string]string{
			"node_type": "1: CA", "node_guid": guid, "sys_image_guid": guid, "node_desc": "ConnectX software model",
			"fw_ver": firmwareText, "reg_pages": "0", "board_id": "MODEL", "hca_type": fmt.Sprintf("MT%d", d.partID()),
			"device/modalias": modalias, "device/vendor": "0x15b3", "device/device": fmt.Sprintf("%#x", d.partID()),
		}))
	for _, p := range d.ports {
		err = errors.Join(err, p.publish())
		err = errors.Join(err, p.publishGIDs(), p.publishCounters())
	}
	return err
}

// publishGIDs links the empty slots to one file, so that the model starts sooner.
func (p *port) publishGIDs() (err error) {
	empty := ""
	for i, entry := range p.gids {
		path := filepath.Join(p.sysfs(), "gids", strconv.Itoa(i))
		if entry.gid == (gid{}) && empty != "" {
			err = errors.Join(err, os.Link(empty, path))
			continue
		} else if entry.gid == (gid{}) {
			empty = path
		}
		err = errors.Join(err, p.publishGID(i))
	}
	return err
}

func (d *device) unpublish() error {
	return errors.Join(unix.Unmount(d.node, unix.MNT_DETACH), os.Remove(d.node),
		os.RemoveAll(filepath.Join(sysNodes, filepath.Base(d.node))), os.RemoveAll(filepath.Join(sysDevices, d.name)))
}

func (p *port) sysfs() string {
	return filepath.Join(sysDevices, p.dev.name, "ports", strconv.Itoa(int(p.number)))
}

func (p *port) publish() error {
	files := map[string]string{
		"state":      map[portState]string{portDown: "1: DOWN", portInit: "2: INIT", portActive: "4: ACTIVE"}[p.state()],
		"phys_state": "5: LinkUp", "link_layer": "InfiniBand", "lid": fmt.Sprintf("%#x", p.lid), "rate": "100 Gb/sec (4X EDR)",
	}
	if !p.up {
		files["phys_state"] = "3: Disabled"
	}
	if p.roce() {
		files["link_layer"] = "Ethernet"
	}
	for i, key := range p.pkeys {
		files["pkeys/"+strconv.Itoa(i)] = fmt.Sprintf("0x%04x", key)
	}
	return errors.Join(writeFiles(p.sysfs(), files), p.publishInterface())
}

// publishInterface describes an InfiniBand port's interface as IPoIB does. Only
// that driver can make such an interface, so netlink reports an Ethernet one.
func (p *port) publishInterface() error {
	attrs := p.link.Attrs()
	files := map[string]string{
		"address": net.HardwareAddr(p.mac[:]).String(), "type": strconv.Itoa(unix.ARPHRD_ETHER),
		"ifindex": strconv.Itoa(attrs.Index), "mtu": strconv.Itoa(p.interfaceMTU()), "dev_port": strconv.Itoa(int(p.number) - 1),
	}
	if !p.roce() {
		flagsAndQPN := []byte{0, 0, 0, 0x40 + p.number}
		files["address"] = net.HardwareAddr(append(flagsAndQPN, p.gids[0].gid[:]...)).String()
		files["type"], files["pkey"] = strconv.Itoa(unix.ARPHRD_INFINIBAND), "0xffff"
	}
	return errors.Join(writeFiles(filepath.Join(sysInterfaces, attrs.Name), files),
		writeFiles(filepath.Join(sysDevices, p.dev.name, "device/net", attrs.Name), files))
}

func (p *port) publishGID(index int) error {
	entry, name := p.gids[index], strconv.Itoa(index)
	files := map[string]string{"gids/" + name: colonHex(entry.gid[:])}
	if entry.gid == (gid{}) {
		_ = os.Remove(filepath.Join(p.sysfs(), "gid_attrs/types", name))
		_ = os.Remove(filepath.Join(p.sysfs(), "gid_attrs/ndevs", name))
		return writeFiles(p.sysfs(), files)
	}
	files["gid_attrs/types/"+name] = "IB/RoCE v1"
	if entry.kind == gidRoCEv2 {
		files["gid_attrs/types/"+name] = "RoCE v2"
	}
	if p.roce() {
		files["gid_attrs/ndevs/"+name] = p.link.Attrs().Name
	}
	return writeFiles(p.sysfs(), files)
}

func colonHex(b []byte) string {
	var groups []string
	for ; len(b) > 0; b = b[2:] {
		groups = append(groups, fmt.Sprintf("%x", b[:2]))
	}
	return strings.Join(groups, ":")
}
