package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

const (
	cmNode = "/dev/infiniband/rdma_cm"
	// The usual limit, within which every default of this command works.
	ampleMemlock = 8 << 20
)

// diagnosis is what --check found. Each error carries its remedy.
type diagnosis struct {
	Usable  bool           `json:"usable"`
	Error   string         `json:"error,omitempty"`
	Memlock memlockReport  `json:"memlock"`
	CMNode  nodeReport     `json:"rdma_cm"`
	Devices []deviceReport `json:"devices"`
}

type memlockReport struct {
	Bytes   int64  `json:"bytes"` // -1 for no limit
	Exempt  bool   `json:"exempt"`
	Warning string `json:"warning,omitempty"`
}

type nodeReport struct {
	Path       string `json:"path"`
	Mode       string `json:"mode,omitempty"`
	Owner      string `json:"owner,omitempty"`
	Accessible bool   `json:"accessible"`
	Error      string `json:"error,omitempty"`
}

type deviceReport struct {
	Name   string       `json:"name"`
	Driver string       `json:"driver"`
	Node   nodeReport   `json:"node"`
	Usable bool         `json:"usable"`
	Error  string       `json:"error,omitempty"`
	Ports  []portReport `json:"ports"`
}

type portReport struct {
	Port      int              `json:"port"`
	State     string           `json:"state"`
	LinkLayer string           `json:"link_layer"`
	MTU       int              `json:"mtu"`
	MaxMTU    int              `json:"max_mtu"`
	GIDs      []gidReport      `json:"gids"`
	Transfers []transferReport `json:"transfers"`
	Usable    bool             `json:"usable"`
	Error     string           `json:"error,omitempty"`
}

type gidReport struct {
	Index     int    `json:"index"`
	GID       string `json:"gid"`
	Type      string `json:"type"`
	Interface string `json:"interface,omitempty"`
	Chosen    bool   `json:"chosen"`
}

type transferReport struct {
	CM        string  `json:"cm"`
	Transport string  `json:"transport"`
	Verified  bool    `json:"verified"`
	RTT       float64 `json:"rtt_us,omitempty"`
	Error     string  `json:"error,omitempty"`
}

func runCheck(ctx context.Context, o *options, stdout io.Writer) (err error) {
	d := diagnose(ctx, o)
	if o.json {
		err = writeJSON(stdout, d)
	} else {
		_, err = io.WriteString(stdout, d.String())
	}
	if !d.Usable {
		return errors.Join(err, fmt.Errorf("no RDMA device is usable with %s", managerNames[o.manager]))
	}
	return err
}

func diagnose(ctx context.Context, o *options) diagnosis {
	d := diagnosis{Memlock: examineMemlock(), CMNode: examineCMNode(), Devices: []deviceReport{}}
	devices, err := uverbs.Devices()
	if err != nil {
		d.Error = err.Error()
		return d
	}
	var names []string
	for _, info := range devices {
		if names = append(names, info.Name); o.device == "" || o.device == info.Name {
			device := examineDevice(ctx, *o, info, d.CMNode.Accessible)
			d.Devices, d.Usable = append(d.Devices, device), d.Usable || device.Usable
		}
	}
	if len(d.Devices) == 0 {
		d.Error = fmt.Sprintf("no RDMA device is named %q; there is: %s", o.device, strings.Join(names, ", "))
	}
	return d
}

func examineMemlock() (r memlockReport) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return memlockReport{Warning: "the limit cannot be read: " + err.Error()}
	}
	r.Bytes = int64(limit.Cur) // RLIM_INFINITY becomes -1
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) == nil {
		r.Exempt = caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
	}
	if !r.Exempt && limit.Cur < ampleMemlock {
		r.Warning = "that is little, and every connection pins memory; raise it with `ulimit -l`, " +
			"or for a container with `--ulimit memlock=-1`"
	}
	return r
}

// examineNode also returns the reason why the node cannot be opened.
func examineNode(path string) (nodeReport, error) {
	r := nodeReport{Path: path}
	info, err := os.Stat(path)
	if err != nil {
		return r, err
	}
	r.Mode = fmt.Sprintf("%04o", info.Mode().Perm())
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		r.Owner = fmt.Sprintf("%d:%d", stat.Uid, stat.Gid)
	}
	if info.Mode()&fs.ModeCharDevice == 0 {
		return r, fmt.Errorf("%s is not a character device: %w", path, fs.ErrNotExist)
	}
	node, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return r, err
	}
	r.Accessible = true
	return r, node.Close()
}

func examineCMNode() nodeReport {
	r, err := examineNode(cmNode)
	switch {
	case err == nil:
	case errors.Is(err, unix.EACCES):
		r.Error = fmt.Sprintf("%v; run `chmod 666 %s` on the host, or join the node's group", err, cmNode)
	default:
		r.Error = fmt.Sprintf("%v; run `modprobe rdma_ucm` on the host, and give a container `--device %s`", err, cmNode)
	}
	return r
}

// examineDevice also lists the ports of a device that has no provider.
func examineDevice(ctx context.Context, o options, info uverbs.DeviceInfo, tryCMA bool) deviceReport {
	r := deviceReport{Name: info.Name, Driver: info.Driver, Ports: []portReport{}}
	r.Node, _ = examineNode(info.Node) // info.Err says it better
	dev, err := uverbs.Open(info.Name, nil)
	if info.Err != nil {
		r.Error = info.Err.Error()
	} else if err != nil {
		r.Error = err.Error()
	}
	if err != nil {
		return r
	}
	defer dev.Close()
	o.device = info.Name
	wanted := o.devicePort
	for o.devicePort = 1; o.devicePort <= dev.Attr().Ports; o.devicePort++ {
		if wanted != 0 && wanted != o.devicePort {
			continue
		}
		port, err := examinePort(dev, o.devicePort)
		if err == nil && info.Err == nil {
			err = port.try(ctx, o, tryCMA)
		}
		if err != nil {
			port.Error = err.Error()
		}
		r.Ports, r.Usable = append(r.Ports, port), r.Usable || port.Usable
	}
	if len(r.Ports) == 0 && r.Error == "" {
		r.Error = fmt.Sprintf("it has no port %d; its ports are 1 to %d", wanted, dev.Attr().Ports)
	}
	return r
}

func examinePort(dev *uverbs.Device, port int) (portReport, error) {
	r := portReport{Port: port, GIDs: []gidReport{}, Transfers: []transferReport{}}
	attr, err := dev.Port(port)
	if err != nil {
		return r, err
	}
	r.State, r.LinkLayer, r.MTU, r.MaxMTU = attr.State.String(), attr.LinkLayer.String(), int(attr.ActiveMTU), int(attr.MaxMTU)
	entries, err := dev.GIDs(port)
	for _, e := range entries {
		r.GIDs = append(r.GIDs, gidReport{Index: e.Index, GID: e.GID.String(), Type: e.Type.String(), Interface: interfaceOf(e)})
	}
	if attr.State != uverbs.PortActive {
		err = fmt.Errorf("%w; bring its interface up with `ip link set <interface> up`, and check the cable", uverbs.ErrPortDown)
	}
	return r, err
}

// interfaceOf gives a name only if this namespace's interface of that index has
// the address, since the index may be another namespace's.
func interfaceOf(e uverbs.GIDEntry) string {
	if e.Ifindex == 0 {
		return ""
	}
	if link, err := net.InterfaceByIndex(e.Ifindex); err == nil {
		addrs, _ := link.Addrs() // then the index must do
		mac := link.HardwareAddr
		if len(mac) == 6 && [3]byte(e.GID[13:]) == [3]byte(mac[3:]) || // the default GID, which needs no address
			slices.ContainsFunc(addrs, func(a net.Addr) bool {
				prefix, ok := a.(*net.IPNet)
				return ok && prefix.IP.Equal(e.GID[:])
			}) {
			return link.Name
		}
	}
	return fmt.Sprintf("#%d", e.Ifindex)
}

// try marks the GID that would be chosen, and moves data through the port. Only
// the manager that the options name decides whether it is usable.
func (r *portReport) try(ctx context.Context, o options, tryCMA bool) error {
	decisive := o.manager
	o.manager = managerSCM
	a, err := open(ctx, &o)
	if err != nil {
		return err
	}
	source, err := a.DefaultGID()
	if err := errors.Join(err, a.Close()); err != nil {
		return err
	}
	for i := range r.GIDs {
		r.GIDs[i].Chosen = r.GIDs[i].Index == source.Index
	}
	r.Usable = true
	for _, o.manager = range []manager{managerSCM, managerCMA} {
		if o.manager != decisive && o.manager == managerCMA && !tryCMA {
			continue
		}
		for _, mode := range []mode{modeRC, modeUD} {
			t := transfer(ctx, &o, mode)
			r.Transfers = append(r.Transfers, t)
			if !t.Verified {
				r.Usable = r.Usable && o.manager != decisive
				break // UD would only fail alike, and as slowly
			}
		}
	}
	return nil
}

func transfer(ctx context.Context, o *options, m mode) transferReport {
	p := defaultPlan
	p.mode, p.iters, p.timeout = m, 10, o.plan.timeout
	c := newClient(p)
	r := c.result(o.manager, c.runSelf(ctx, o))
	return transferReport{r.CM, r.Transport, r.Verified, r.RTT.P50, r.Error}
}
