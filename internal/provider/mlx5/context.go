// Package mlx5 is the provider for ConnectX-4 and later. Its queues are rings in
// the process's own memory, which the kernel pins for the device. A doorbell is a
// store to a mapped register, so posting, polling and arming make no system call.
//
// Nothing that the device writes is trusted as an index or an address. For that
// reason scatter-to-CQE is off: with it the CPU would copy small payloads to an
// SGE's address, which only the device can check.
package mlx5

import (
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
)

const blueFlameVariable = "PURERDMA_BLUEFLAME"

// endpointInline makes an inline write exactly the 256 bytes that BlueFlame takes.
const endpointInline = 220

// linePair is two cache lines, which some CPUs fetch together.
const linePair = 128

type context struct {
	conn       *abi.Conn
	host       provider.Host
	attr       abi.DeviceAttr
	limits     limits
	recordSize int
	maxMessage uint64
	// userIndex and ece go into the creation of every QP. A CQE of either version
	// holds its QP's number, so the index need not tell QPs apart.
	userIndex, ece uint32

	uars   uars
	memory memory
	links  sync.Map // of a port's number to its link
}

// link is what never changes about a port.
type link struct{ roce, needsGRH bool }

// Driver describes the provider.
var Driver = provider.Driver{
	ID: abi.DriverMLX5, Devices: "ConnectX-4 and later", SysfsFile: "reg_pages", Open: open, Unsupported: errArchitecture,
}

func open(conn *abi.Conn, host provider.Host) (provider.Context, int, error) {
	blueFlame, err := wantsBlueFlame(os.Getenv(blueFlameVariable))
	if err != nil {
		return nil, 0, err
	}
	total, private := registerCounts(os.Getpagesize())
	req := contextReq{
		TotalNumBfregs: uint32(total), NumLowLatencyBfregs: uint32(private), MaxCQEVersion: 1, LibCaps: libCap4KUAR,
	}
	if !conn.UsesWrite() { // only an ioctl can allocate a UAR
		req.LibCaps |= libCapDynamicUAR
	}
	var resp contextResp
	asyncFD, err := conn.GetContext(abi.DriverData{In: abi.Bytes(&req), Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, 0, err
	}
	c := &context{conn: conn, host: host}
	err = c.start(&resp, blueFlame)
	if err != nil {
		c.Release()
		_ = sys.Close(asyncFD)
		return nil, 0, err
	}
	return c, asyncFD, nil
}

func wantsBlueFlame(setting string) (bool, error) {
	switch strings.ToLower(setting) {
	case "", "1", "t", "true", "y", "yes", "on":
		return true, nil
	case "0", "f", "false", "n", "no", "off":
		return false, nil
	}
	return false, invalid("%s is %q; set it to 0 to turn BlueFlame off, or to 1", blueFlameVariable, setting)
}

func (c *context) start(resp *contextResp, blueFlame bool) error {
	c.limits = limitsOf(resp)
	c.recordSize = int(powerOfTwo(uint64(min(max(resp.CacheLineSize, linePair), uarSize))))
	if resp.CQEVersion == 0 {
		c.userIndex = noUserIndex
	}
	if resp.CompMask&contextHasECE != 0 {
		c.ece = eceVersion1
	}
	attr, err := c.conn.QueryDevice()
	if err != nil {
		return err
	}
	c.attr = c.limits.narrow(attr)
	port, err := c.conn.QueryPort(1)
	if err != nil {
		return err
	}
	c.maxMessage = uint64(port.MaxMsgSize)
	return c.uars.open(c.conn, resp, blueFlame)
}

func (c *context) Attr() abi.DeviceAttr { return c.attr }

func (c *context) Caps() provider.Caps {
	caps := provider.Caps{Ops: provider.BasicOps, Inline: endpointInline, MaxMessage: c.maxMessage, MaxRetries: 7}
	// The kernel reports atomics only if the device answers in host order.
	if c.attr.AtomicCap != 0 {
		caps.Ops |= provider.AtomicOps
	}
	if c.attr.CapFlags&deviceHasWindows != 0 {
		caps.Ops |= provider.WindowOps
	}
	return caps
}

func (c *context) NewPD() (abi.Handle, error) {
	var resp pdResp
	return c.conn.AllocPD(abi.DriverData{Out: abi.Bytes(&resp)})
}

// Destroy never finds a window in the way: the device checks a window's MR at each use.
func (c *context) Destroy(kind abi.Object, handle abi.Handle) error {
	return c.conn.Destroy(kind, handle)
}

// linkOf asks once for each port, since a query of a port waits for the firmware.
func (c *context) linkOf(port uint8) (link, error) {
	if known, ok := c.links.Load(port); ok {
		return known.(link), nil
	}
	attr, err := c.conn.QueryPort(port)
	if err != nil {
		return link{}, fmt.Errorf("query port %d: %w", port, err)
	}
	roce := attr.LinkLayer == linkLayerEthernet
	l := link{roce: roce, needsGRH: roce || attr.Flags&abi.PortNeedsGRH != 0}
	c.links.Store(port, l)
	return l, nil
}

func (c *context) Release() {
	c.uars.release()
	c.memory.release()
}
