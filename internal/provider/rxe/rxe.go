// Package rxe is the provider for soft-RoCE, the kernel's software RDMA device.
// Its queues are rings mapped from the kernel, and its doorbell is a command.
package rxe

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
)

// Driver describes this provider.
var Driver = provider.Driver{ID: abi.DriverRXE, Devices: "soft-RoCE", SysfsFile: "parent", Open: open}

// How a host gets a device.
const (
	LoadAdvice = "for soft-RoCE `modprobe rdma_rxe`"
	AddAdvice  = "for soft-RoCE run `rdma link add rxe0 type rxe netdev <interface>` on the host"
)

type context struct {
	conn *abi.Conn
	attr abi.DeviceAttr
}

func open(conn *abi.Conn, _ provider.Host) (provider.Context, int, error) {
	asyncFD, err := conn.GetContext(abi.DriverData{})
	if err != nil {
		return nil, 0, err
	}
	attr, err := conn.QueryDevice()
	if err != nil {
		_ = sys.Close(asyncFD)
		return nil, 0, err
	}
	return &context{conn, attr}, asyncFD, nil
}

func (*context) Caps() provider.Caps {
	return provider.Caps{
		Ops:        provider.BasicOps | provider.AtomicOps | provider.WindowOps,
		NotOnUC:    1 << provider.OpLocalInvalidate,
		Inline:     256,
		MaxMessage: 1 << 31, // Linux 6.1 reports 8 MiB, and carries more
		MaxRetries: 6,       // rxe takes 7 as "for ever"
		// Only an ACK restores the retries, and within a request rxe asks for one in 66 packets.
		// At 2% loss, seven losses hit a request of 16 packets about once in six million.
		SafePackets: 16,
		Quirks: provider.YieldWhileSpinning | provider.FailOnPortDown | provider.SerialCMDestroy |
			provider.InitialNamespaceOnly | provider.VagueLocalErrors | provider.NeighborStallsQP |
			provider.LosesSharedReceive | provider.EarlyFirstRetry | provider.RepeatsBind,
	}
}

func (c *context) Attr() abi.DeviceAttr       { return c.attr }
func (c *context) NewPD() (abi.Handle, error) { return c.conn.AllocPD(abi.DriverData{}) }

func (c *context) Destroy(kind abi.Object, h abi.Handle) error {
	err := c.conn.Destroy(kind, h)
	if kind == abi.ObjectMR && err == sys.EINVAL { // a window is bound to it
		return sys.EBUSY
	}
	return err
}

// Release has nothing to do: an rxe context maps no memory of its own.
func (*context) Release() {}

// abandon destroys an object that cannot be used.
func (c *context) abandon(kind abi.Object, h abi.Handle, cause error) error {
	return errors.Join(cause, c.conn.Destroy(kind, h))
}

// NewAH puts the AH's number, by which requests name it, at the start of the vector.
func (c *context) NewAH(pd abi.Handle, attr abi.AHAttr) (ah provider.AH, err error) {
	var resp createAHResp
	ah.Handle, err = c.conn.CreateAH(pd, attr, abi.DriverData{Out: abi.Bytes(&resp)})
	switch {
	case err == sys.EINVAL: // which is all that rxe says when it has run out
		return ah, fmt.Errorf("%w, for a bad path or because all %d AHs of the device are in use", err, c.attr.MaxAH)
	case err != nil:
		return ah, err
	case resp.Number == 0:
		return ah, c.abandon(abi.ObjectAH, ah.Handle,
			errors.New("this kernel's rxe does not number its AHs; UD needs Linux 5.16 or later"))
	}
	ah.InKernel = true
	binary.NativeEndian.PutUint32(ah.Vector[:], resp.Number)
	return ah, nil
}
