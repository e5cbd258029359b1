// Package rxe is the provider for soft-RoCE, the kernel's software RDMA device.
// Its queues are rings mapped from the kernel, and its doorbell is a command.
package rxe

import (
	"errors"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

func init() { provider.Drivers[abi.DriverRXE] = open }

type context struct{ conn *abi.Conn }

func open(conn *abi.Conn) (provider.Context, int, error) {
	asyncFD, err := conn.GetContext(abi.DriverData{})
	return context{conn}, asyncFD, err
}

func (c context) AllocPD() (abi.Handle, error) { return c.conn.AllocPD(abi.DriverData{}) }

// Release has nothing to do: an rxe context maps no memory of its own.
func (context) Release() {}

// abandon destroys an object whose rings could not be mapped.
func (c context) abandon(kind abi.Object, h abi.Handle, cause error) error {
	return errors.Join(cause, c.conn.Destroy(kind, h))
}

// ah is a kernel AH. Requests name it by its number, which is not its handle.
type ah struct {
	conn   *abi.Conn
	handle abi.Handle
	number uint32
}

func (c context) CreateAH(pd abi.Handle, attr abi.AHAttr) (provider.AH, error) {
	var resp createAHResp
	handle, err := c.conn.CreateAH(pd, attr, abi.DriverData{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	if resp.Number == 0 {
		return nil, c.abandon(abi.ObjectAH, handle, errors.New("this kernel's rxe does not number its AHs; UD needs Linux 5.16 or later"))
	}
	return &ah{c.conn, handle, resp.Number}, nil
}

func (a *ah) Destroy() error { return a.conn.Destroy(abi.ObjectAH, a.handle) }
