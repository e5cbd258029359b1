package connectx

import (
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

type (
	mrRequest struct {
		_                   uint64
		Start, Length, IOVA uint64
		PD                  uint32
		Access              access
	}
	mrResponse struct{ Handle, LKey, RKey uint32 }
)

// check follows ib_check_mr_access.
func (a access) check() error {
	switch {
	case a&(remoteWrite|remoteAtomic) != 0 && a&localWrite == 0, a&^knownAccess != 0:
		return unix.EINVAL
	case a&flushAccess != 0:
		return unix.EOPNOTSUPP
	}
	return nil
}

func (a access) writable() bool { return a&(localWrite|windowBind) != 0 }

// registerMR follows ib_uverbs_reg_mr.
func registerMR(c *call, req *mrRequest, resp *mrResponse) error {
	if req.Start%pageSize != req.IOVA%pageSize {
		return unix.EINVAL
	}
	return c.addRegion(req, resp, c.userMemory)
}

func (c *call) addRegion(req *mrRequest, resp *mrResponse, get func(*mrRequest) (*umem, error)) error {
	err := req.Access.check()
	if err != nil {
		return err
	}
	p, err := lookup[pd](c, kindPD, req.PD)
	if err != nil {
		return err
	}
	memory, err := get(req)
	if err != nil {
		return err
	}
	k := &mkey{pd: p, start: req.IOVA, length: req.Length, access: req.Access, memory: memory}
	resp.Handle = c.addKey(k, kindMR)
	resp.LKey, resp.RKey = k.key, k.key
	return nil
}

// userMemory follows mlx5_ib_reg_user_mr and create_user_odp_mr, which pins and checks nothing.
func (c *call) userMemory(req *mrRequest) (*umem, error) {
	if req.Access&onDemand == 0 {
		return c.pin(req.Start, req.Length, req.Access.writable())
	}
	switch implicit := req.Start == 0 && req.Length == math.MaxUint64; {
	case implicit && req.IOVA != 0, req.Length == 0 && req.Start%pageSize == 0:
		return nil, unix.EINVAL
	case !implicit && (req.Length > math.MaxUint64-pageSize || req.Start > math.MaxUint64-pageSize-req.Length):
		return nil, unix.EOVERFLOW
	}
	return &umem{extent: extent{req.Start, req.Length}, ctx: c.ctx, proc: c.proc, writable: req.Access.writable(), onDemand: true}, nil
}

// A dmaBufRequest has the attributes of REG_DMABUF_MR.
type dmaBufRequest struct {
	Offset, Length, IOVA uint64
	PD                   uint32
	FD                   int32
	Access               access
}

// registerDMABuf follows the method's handler and ib_umem_dmabuf_get.
func registerDMABuf(c *call, req *dmaBufRequest, resp *mrResponse) error {
	if req.Offset%pageSize != req.IOVA%pageSize || req.Access&^(basicAccess|relaxedOrdering) != 0 {
		return unix.EINVAL
	}
	region := &mrRequest{Start: req.Offset, Length: req.Length, IOVA: req.IOVA, PD: req.PD, Access: req.Access}
	return c.addRegion(region, resp, func(*mrRequest) (*umem, error) {
		file, size, err := c.openDMABuf(req.FD)
		if err != nil {
			return nil, err
		}
		if req.Offset > size || req.Length > size-req.Offset || req.Length == 0 && req.Offset%pageSize == 0 {
			_ = file.Close()
			return nil, unix.EINVAL
		}
		return &umem{extent: extent{req.Offset, req.Length}, ctx: c.ctx, proc: c.proc, writable: req.Access.writable(), dmaBuf: file}, nil
	})
}

// openDMABuf follows dma_buf_get. Only a driver can export a dma-buf, so a memfd stands in for one.
func (c *call) openDMABuf(fd int32) (file *os.File, size uint64, err error) {
	path := fmt.Sprintf("/proc/%d/fd/%d", c.tid, fd)
	target, err := os.Readlink(path)
	if err != nil {
		return nil, 0, unix.EBADF
	}
	if !strings.HasPrefix(target, "/memfd:") || c.m.identify(c.trap, fd) != nil {
		return nil, 0, unix.EINVAL
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, 0, err
	}
	file, err = os.OpenFile(path, os.O_RDWR, 0)
	return file, uint64(info.Size()), err
}

type reregRequest struct {
	_                   uint64
	Handle, Flags       uint32
	Start, Length, IOVA uint64
	PD                  uint32
	Access              access
}

// reregisterMR follows ib_uverbs_rereg_mr and mlx5_ib_rereg_user_mr. The driver
// keeps the key if it can change the region in place. For new memory that
// depends on its cache, and the model always gives a new key.
func reregisterMR(c *call, req *reregRequest, resp *struct{ LKey, RKey uint32 }) error {
	const newMemory, newPD, newAccess = 1, 2, 4
	switch {
	case req.Flags&^(newMemory|newPD|newAccess) != 0:
		return unix.EOPNOTSUPP
	case req.Flags == 0, req.Flags&newMemory != 0 && req.Start%pageSize != req.IOVA%pageSize:
		return unix.EINVAL
	}
	k, err := lookup[mkey](c, kindMR, req.Handle)
	if err != nil {
		return err
	}
	rights, p := k.access, k.pd
	if req.Flags&newAccess != 0 {
		rights, err = req.Access, req.Access.check()
	}
	if req.Flags&newPD != 0 && err == nil {
		p, err = lookup[pd](c, kindPD, req.PD)
	}
	// A ConnectX-5 cannot change relaxed ordering in place.
	switch inPlace := (rights^k.access)&^basicAccess == 0; {
	case err != nil:
		return err
	case req.Flags&newMemory != 0:
		memory, err := c.userMemory(&mrRequest{Start: req.Start, Length: req.Length, IOVA: req.IOVA, Access: rights})
		if err != nil {
			return err
		}
		k.memory.unpin()
		k.memory, k.start, k.length = memory, req.IOVA, req.Length
		c.dev.renewKey(k)
	case rights.writable() && !k.memory.writable:
		return unix.EACCES
	case !inPlace && (k.memory.onDemand || k.memory.dmaBuf != nil):
		return unix.EOPNOTSUPP
	case !inPlace:
		c.dev.renewKey(k)
	}
	k.pd.users--
	p.users++
	k.pd, k.parents, k.access = p, []*object{&p.object}, rights
	resp.LKey, resp.RKey = k.key, k.key
	return nil
}

// faultIn reports whether the device can get the pages of an on-demand region for a QP.
// It has page faults for RC, and for UD's sends.
func (u *umem) faultIn(kind qpType, e extent, write bool) bool {
	return (kind == typeRC || kind == typeUD && !write) && u.proc.mapped(e.addr, e.addr+e.length, write)
}

// transferDMABuf is transfer for a dma-buf, where an address is an offset.
func (u *umem) transferDMABuf(write bool, b []byte, at uint64) (err error) {
	if write {
		_, err = u.dmaBuf.WriteAt(b, int64(at))
	} else {
		_, err = u.dmaBuf.ReadAt(b, int64(at))
	}
	return err
}
