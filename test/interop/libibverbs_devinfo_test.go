package interop_test

import (
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

func TestLibibverbsReportsTheSameAttributes(t *testing.T) {
	link := device.Require(t)
	out, err := exec.Command(requireProgram(t, "ibv_devinfo", "ibverbs-utils"), "-v", "-d", link.Name).CombinedOutput()
	require.NoError(t, err, "%v\n%s", err, out)
	theirs := map[string]string{}
	for line := range strings.Lines(string(out)) {
		name, value, _ := strings.Cut(line, ":")
		theirs[strings.TrimSpace(name)] = strings.TrimSpace(value)
	}

	for _, route := range []uverbs.CommandRoute{uverbs.RouteIoctl, uverbs.RouteWrite} {
		t.Run(route.String(), func(t *testing.T) {
			device.CheckLeaks(t)
			ours, gids := devinfo(t, link.Name, route)
			for name, value := range ours {
				// A coded value is printed as "meaning (code)".
				assert.False(t, theirs[name] != value && !strings.HasSuffix(theirs[name], " ("+value+")") && !strings.HasPrefix(theirs[name], value+" ("), "%s is %q, and ibv_devinfo says %q", name, value, theirs[name])
			}
			want := strings.Count(string(out), "GID[")
			assert.Equal(t, want, gids)
			assert.NotZero(t, gids)
		})
	}
}

// devinfo returns our attributes as ibv_devinfo prints them, and the number of GIDs.
func devinfo(t *testing.T, name string, route uverbs.CommandRoute) (map[string]string, int) {
	dev, err := uverbs.Open(name, &uverbs.Config{CommandRoute: route})
	require.NoError(t, err)
	defer dev.Close()
	port, err := dev.Port(1)
	require.NoError(t, err)
	gids, err := dev.GIDs(1)
	require.NoError(t, err)

	a, f := dev.Attr(), fmt.Sprintf
	guid := func(g uint64) string {
		return f("%04x:%04x:%04x:%04x", g>>48, uint16(g>>32), uint16(g>>16), uint16(g))
	}
	lines := map[string]string{
		"hca_id":           dev.Name(),
		"fw_ver":           f("%d.%d.%d", uint16(a.FirmwareVersion>>32), uint16(a.FirmwareVersion>>16), uint16(a.FirmwareVersion)),
		"node_guid":        guid(a.NodeGUID),
		"sys_image_guid":   guid(a.SysImageGUID),
		"vendor_id":        f("0x%04x", a.VendorID),
		"hw_ver":           f("0x%X", a.HardwareVersion),
		"max_mr_size":      f("%#x", a.MaxMRSize),
		"device_cap_flags": f("0x%08x", a.Caps),
		"atomic_cap":       map[bool]string{false: "ATOMIC_NONE", true: "ATOMIC_HCA"}[a.Atomics],
		"state":            f("PORT_%v", port.State),
		"link_layer":       port.LinkLayer.String(),
		"port_lmc":         f("0x%02x", port.LMC),
		"max_msg_sz":       f("%#x", port.MaxMessage),
		"port_cap_flags":   f("0x%08x", port.Caps),
	}
	for name, n := range map[string]int{
		"vendor_part_id": int(a.VendorPartID), "phys_port_cnt": a.Ports,
		"max_pd": a.MaxPD, "max_mr": a.MaxMR, "max_mw": a.MaxMW, "max_cq": a.MaxCQ, "max_qp": a.MaxQP, "max_srq": a.MaxSRQ,
		"max_ah": a.MaxAH, "max_mcast_grp": a.MaxMulticastGroups, "max_cqe": a.MaxCQSize, "max_qp_wr": a.MaxQPDepth,
		"max_srq_wr": a.MaxSRQDepth, "max_sge": a.MaxSGE, "max_srq_sge": a.MaxSRQSGE,
		"max_qp_init_rd_atom": a.MaxReadsOut, "max_qp_rd_atom": a.MaxReadsIn,
		"max_mtu": int(port.MaxMTU), "active_mtu": int(port.ActiveMTU), "port_lid": int(port.LID), "sm_lid": int(port.SMLID),
		"gid_tbl_len": port.GIDTableLen, "pkey_tbl_len": port.PKeyTableLen,
		"phys_state": int(port.PhysState), "active_width": int(port.ActiveWidth), "active_speed": int(port.ActiveSpeed),
	} {
		lines[name] = f("%d", n)
	}
	for _, e := range gids {
		lines[f("GID[%3d]", e.Index)] = f("%v, %v", netip.AddrFrom16(e.GID), e.Type)
	}
	return lines, len(gids)
}
