package main

import (
	"cmp"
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

	"github.com/purerdma/purerdma/cmd/scm-pingpong/internal/selftest"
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
	Passed  *bool          `json:"passed,omitempty"` // with --full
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
	Name     string       `json:"name"`
	Driver   string       `json:"driver"`
	Firmware string       `json:"firmware,omitempty"`
	Node     nodeReport   `json:"node"`
	Usable   bool         `json:"usable"`
	Error    string       `json:"error,omitempty"`
	Ports    []portReport `json:"ports"`
}

type portReport struct {
	Port      int               `json:"port"`
	State     string            `json:"state"`
	LinkLayer string            `json:"link_layer"`
	LID       uint16            `json:"lid,omitempty"`
	MTU       int               `json:"mtu"`
	MaxMTU    int               `json:"max_mtu"`
	GIDs      []gidReport       `json:"gids"`
	Transfers []transferReport  `json:"transfers"`
	Steps     []selftest.Result `json:"steps,omitempty"`
	Usable    bool              `json:"usable"`
	Error     string            `json:"error,omitempty"`
}

type gidReport struct {
	Index     int    `json:"index"`
	GID       string `json:"gid"`
	Type      string `json:"type"`
	Interface string `json:"interface,omitempty"`
	Chosen    bool   `json:"chosen"`
}

type transferReport struct {
	CM          string  `json:"cm"`
	Transport   string  `json:"transport"`
	Verified    bool    `json:"verified"`
	RTT         float64 `json:"rtt_us,omitempty"`
	Error       string  `json:"error,omitempty"`
	unsupported bool
}

func runCheck(ctx context.Context, o *options, stdout io.Writer) error {
	text := stdout
	if o.json {
		text = io.Discard
	}
	if o.full {
		var cancel context.CancelFunc
		ctx, cancel = selftest.WithTotalLimit(ctx, o.plan.timeout)
		defer cancel()
	}
	d := diagnose(ctx, o)
	_, err := io.WriteString(text, d.String())
	if o.full {
		err = errors.Join(err, d.runSteps(ctx, *o, selftest.NewSuite(text, o.plan.timeout)))
		d.Passed = new(d.Usable && err == nil)
	}
	if o.json {
		err = errors.Join(err, writeJSON(stdout, d))
	}
	if !d.Usable {
		return errors.Join(err, fmt.Errorf("no RDMA device is usable with %s", o.manager))
	}
	return err
}

// runSteps runs the steps of --full on each port that has a source GID.
func (d diagnosis) runSteps(ctx context.Context, o options, suite *selftest.Suite) error {
	for _, dev := range d.Devices {
		for i, port := range dev.Ports {
			if chosen := slices.IndexFunc(port.GIDs, func(g gidReport) bool { return g.Chosen }); chosen >= 0 {
				o.device, o.devicePort = dev.Name, port.Port
				target := selftest.Port{Device: dev.Name, Driver: dev.Driver, Firmware: dev.Firmware, Number: port.Port, GIDIndex: port.GIDs[chosen].Index}
				dev.Ports[i].Steps = suite.CheckPort(ctx, target, managerNames, func(ctx context.Context, manager string, flags []string) error {
					if manager == "cma" && !d.CMNode.Accessible {
						return fmt.Errorf("%w: %s cannot be opened", errors.ErrUnsupported, cmNode)
					}
					_, err := runLoopback(ctx, o, manager, flags...)
					return err
				})
			}
		}
	}
	return suite.Finish()
}

func diagnose(ctx context.Context, o *options) diagnosis {
	devices, err := uverbs.Devices()
	d := diagnosis{Error: errorText(err), Memlock: examineMemlock(), CMNode: examineCMNode(), Devices: []deviceReport{}}
	var names []string
	for _, info := range devices {
		names = append(names, info.Name)
		if o.device == "" || o.device == info.Name {
			device := examineDevice(ctx, *o, info, d.CMNode.Accessible)
			d.Devices, d.Usable = append(d.Devices, device), d.Usable || device.Usable
		}
	}
	if err == nil && len(d.Devices) == 0 {
		d.Error = fmt.Sprintf("no RDMA device is named %q; there is: %s", o.device, strings.Join(names, ", "))
	}
	return d
}

func examineMemlock() memlockReport {
	bytes, exempt, err := memlockLimit()
	r := memlockReport{Bytes: bytes, Exempt: exempt}
	if err != nil {
		r.Warning = "the limit cannot be read: " + err.Error()
	} else if !exempt && uint64(bytes) < ampleMemlock {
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
	r.Mode, r.Owner = fmt.Sprintf("%04o", info.Mode().Perm()), ownerOf(info)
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
	case errors.Is(err, syscall.EACCES):
		r.Error = fmt.Sprintf("%v; run `chmod 666 %s` on the host, or join the node's group", err, cmNode)
	default:
		r.Error = fmt.Sprintf("%v; run `modprobe rdma_ucm` on the host, and give a container `--device %s`", err, cmNode)
	}
	return r
}

// examineDevice also lists the ports of a device that has no provider.
func examineDevice(ctx context.Context, o options, info uverbs.DeviceInfo, tryCMA bool) deviceReport {
	r := deviceReport{Name: info.Name, Driver: info.Driver, Ports: []portReport{}}
	r.Node, _ = examineNode(info.Node) // info.Err has the error with its remedy
	dev, err := uverbs.Open(info.Name, nil)
	r.Error = errorText(cmp.Or(info.Err, err))
	if err != nil {
		return r
	}
	defer dev.Close()
	if v := dev.Attr().FirmwareVersion; v != 0 && info.Err == nil { // only a provider's driver has a known format
		r.Firmware = fmt.Sprintf("%d.%d.%04d", uint16(v>>32), uint16(v>>16), uint16(v))
	}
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
		port.Error = errorText(err)
		r.Ports, r.Usable = append(r.Ports, port), r.Usable || port.Usable
	}
	if len(r.Ports) == 0 && r.Error == "" {
		o.devicePort = wanted
		_, err = defaultGID(ctx, o) // the error says how many ports there are
		r.Error = errorText(err)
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
	r.LID = attr.LID
	entries, err := dev.GIDs(port)
	for _, e := range entries {
		r.GIDs = append(r.GIDs, gidReport{Index: e.Index, GID: e.GID.String(), Type: e.Type.String(), Interface: interfaceOf(e)})
	}
	switch {
	case attr.State == uverbs.PortActive:
	case attr.LinkLayer != uverbs.InfiniBand:
		err = fmt.Errorf("%w; bring its interface up with `ip link set <interface> up`, and check the cable", uverbs.ErrPortDown)
	case attr.State == uverbs.PortDown:
		err = fmt.Errorf("%w; check the cable, and the port of the switch", uverbs.ErrPortDown)
	default:
		err = errors.New("no subnet manager has made the port active; run one, such as opensm, on the fabric")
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
		addrs, _ := link.Addrs() // on failure, the index is shown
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
	source, err := defaultGID(ctx, o)
	if err != nil {
		return err
	}
	for i := range r.GIDs {
		r.GIDs[i].Chosen = r.GIDs[i].Index == source.Index
	}
	r.Usable = true
	for _, manager := range managerNames {
		if manager == "cma" && o.manager != "cma" && !tryCMA {
			continue
		}
		for _, flags := range [][]string{{"-n10"}, {"-n10", "--ud"}} {
			t, err := runLoopback(ctx, o, manager, flags...)
			r.Transfers = append(r.Transfers, transferReport{t.CM, t.Transport, t.Verified, t.RTT.P50, t.Error, errors.Is(err, errors.ErrUnsupported)})
			if err != nil {
				r.Usable = r.Usable && o.manager != manager
				break // UD would fail for the same reason, after another timeout
			}
		}
	}
	return nil
}

// runLoopback makes the --self run that the flags describe, on the port of o.
func runLoopback(ctx context.Context, o options, manager string, flags ...string) (result, error) {
	run, _ := parseArgs(flags) // they are constants of this program
	run.plan.timeout = o.plan.timeout
	o.manager, o.plan, o.given = manager, run.plan, nil
	c := newClient(&o)
	err := errors.Join(c.runSelf(ctx, &o), context.Cause(ctx)) // a run that was cut short has not passed
	return c.result(manager, err), err
}
