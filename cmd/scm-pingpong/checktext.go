package main

import (
	"fmt"
	"strings"
)

// outline is indented text.
type outline struct{ strings.Builder }

func (o *outline) line(depth int, format string, args ...any) {
	indent := strings.Repeat("  ", depth)
	o.WriteString(indent + strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "\n  "+indent) + "\n")
}

// remark adds a line unless text is empty.
func (o *outline) remark(depth int, label, text string) {
	if text != "" {
		o.line(depth, "%s: %s", label, text)
	}
}

func (d diagnosis) String() string {
	var o outline
	o.line(0, "memlock limit: %v", d.Memlock)
	o.remark(1, "warning", d.Memlock.Warning)
	o.line(0, "rdma_cm node: %v", d.CMNode)
	o.remark(1, "only cma needs it", d.CMNode.Error)
	o.remark(0, "FAULT", d.Error)
	var usable []string
	for _, device := range d.Devices {
		o.line(0, "%s: driver %s", device.Name, device.Driver)
		if device.Node.Path != "" {
			o.line(1, "node: %v", device.Node)
		}
		o.remark(1, "firmware", device.Firmware)
		o.remark(1, "FAULT", device.Error)
		for _, port := range device.Ports {
			port.describe(&o)
		}
		if device.Usable {
			usable = append(usable, device.Name)
		}
	}
	o.remark(0, "usable", strings.Join(usable, ", "))
	return o.String()
}

func (r portReport) describe(o *outline) {
	o.line(1, "port %d: %s, %s, MTU %d (at most %d)", r.Port, r.State, r.LinkLayer, r.MTU, r.MaxMTU)
	if r.LID != 0 {
		o.line(2, "LID %d", r.LID)
	}
	for _, g := range r.GIDs {
		text := fmt.Sprintf("GID %d: %s, %s", g.Index, g.GID, g.Type)
		if g.Interface != "" {
			text += ", interface " + g.Interface
		}
		if g.Chosen {
			text += " (chosen)"
		}
		o.line(2, "%s", text)
	}
	o.remark(2, "FAULT", r.Error)
	for _, t := range r.Transfers {
		outcome := fmt.Sprintf("ok, %.0f us a round trip", t.RTT)
		if t.unsupported {
			outcome = "not run: " + t.Error
		} else if !t.Verified {
			outcome = "FAULT: " + t.Error
		}
		o.line(2, "loopback %s by %s: %s", strings.ToUpper(t.Transport), t.CM, outcome)
	}
}

func (r memlockReport) String() string {
	switch {
	case r.Bytes < 0:
		return "unlimited"
	case r.Exempt:
		return fmt.Sprintf("%d KiB, lifted by CAP_IPC_LOCK", r.Bytes>>10)
	}
	return fmt.Sprintf("%d KiB", r.Bytes>>10)
}

func (r nodeReport) String() string {
	if r.Mode == "" {
		return r.Path + ", not found"
	}
	access := "accessible"
	if !r.Accessible {
		access = "not accessible"
	}
	return fmt.Sprintf("%s, mode %s, owner %s, %s", r.Path, r.Mode, r.Owner, access)
}
