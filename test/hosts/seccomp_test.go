package hosts_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

// A refusal holds the errno that a seccomp filter gives for each call, or zero.
type refusal struct{ ioctl, rdmaNetlink, anyNetlink unix.Errno }

func refusing(r refusal) fitting { return func(b *box) { b.refused = r } }

// install puts the filter on the calling thread.
func (r refusal) install() error {
	if r == (refusal{}) {
		return nil
	}
	// Offsets into struct seccomp_data, and RDMA_VERBS_IOCTL.
	const number, arg0, arg1, arg2, verbsIoctl = 0, 16, 24, 32, 0xc0181b01
	var filter []unix.SockFilter
	refuse := func(errno unix.Errno, matches ...[2]uint32) {
		if errno == 0 {
			return
		}
		for i, match := range matches {
			filter = append(filter,
				unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: match[0]},
				unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: match[1], Jf: uint8(2*(len(matches)-i) - 1)})
		}
		filter = append(filter, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(errno)})
	}
	socket, netlink := [2]uint32{number, unix.SYS_SOCKET}, [2]uint32{arg0, unix.AF_NETLINK}
	refuse(r.ioctl, [2]uint32{number, unix.SYS_IOCTL}, [2]uint32{arg1, verbsIoctl})
	refuse(r.rdmaNetlink, socket, netlink, [2]uint32{arg2, unix.NETLINK_RDMA})
	refuse(r.anyNetlink, socket, netlink)
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})

	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	var pins runtime.Pinner
	defer pins.Unpin()
	pins.Pin(program)
	return unix.Prctl(unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(abi.Address(abi.Bytes(program))), 0, 0)
}

// denyDevices starts the program in a cgroup that may open no device.
func denyDevices(b *box) {
	const dir = "/sys/fs/cgroup/no-devices"
	require.NoError(b.t, unix.Mkdir(dir, 0o755))
	cgroup, err := unix.Open(dir, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	require.NoError(b.t, err)
	b.t.Cleanup(func() {
		require.NoError(b.t, unix.Close(cgroup))
		require.NoError(b.t, unix.Rmdir(dir))
	})
	b.attr.UseCgroupFD, b.attr.CgroupFD = true, cgroup

	var pins runtime.Pinner
	defer pins.Unpin()
	address := func(data []byte) uint64 {
		pins.Pin(&data[0])
		return abi.Address(data)
	}
	bpf := func(command uintptr, fields ...uint64) uint64 {
		var attr bytes.Buffer
		require.NoError(b.t, binary.Write(&attr, binary.LittleEndian, fields))
		fd, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(address(attr.Bytes())), uintptr(attr.Len()))
		require.Zero(b.t, errno, "bpf(%d): %v", command, errno)
		return uint64(fd)
	}
	returnZero := []byte{0: unix.BPF_ALU64 | unix.BPF_MOV, 8: unix.BPF_JMP | unix.BPF_EXIT, 15: 0}
	program := bpf(unix.BPF_PROG_LOAD, unix.BPF_PROG_TYPE_CGROUP_DEVICE|2<<32, address(returnZero), address(make([]byte, 1)))
	bpf(unix.BPF_PROG_ATTACH, uint64(cgroup)|program<<32, unix.BPF_CGROUP_DEVICE)
	require.NoError(b.t, unix.Close(int(program)))
}

func TestUnderSeccomp(t *testing.T) {
	sameOnEveryKernel(t)
	ioctl := refusing(refusal{ioctl: unix.EPERM})
	netlink := refusing(refusal{rdmaNetlink: unix.EPERM})
	both := refusing(refusal{ioctl: unix.ENOSYS, rdmaNetlink: unix.EPERM})
	worksAs := func(name string, route uverbs.CommandRoute) func(*testing.T, []rxe.Link) {
		return func(t *testing.T, links []rxe.Link) {
			a := open(t, "", nil)
			d := a.Device()
			assert.Equal(t, name, d.Name())
			assert.Equal(t, "rxe", d.Driver())
			assert.Equal(t, route, d.CommandRoute())
			require.NoError(t, exchange(t, a, a, links[0].Addr.String()))
		}
	}
	runSituations(t, []situation{
		{"no netlink", []fitting{asNobody, netlink}, func(t *testing.T, links []rxe.Link) {
			worksAs("uverbs0", uverbs.RouteIoctl)(t, links)
			_, err := scm.Open("rxe0", nil)
			expect(t, err, uverbs.ErrNoDevice, `"rxe0"`, "uverbs0", "RDMA netlink or /sys")
		}},
		{"no netlink with sysfs", []fitting{asNobody, netlink, withSysfs}, worksAs("rxe0", uverbs.RouteIoctl)},
		{"no netlink and a renamed node", []fitting{netlink, withNodeAt("nic")}, worksAs("nic", uverbs.RouteIoctl)},
		{"no netlink and no node", []fitting{netlink, withoutNodes},
			openFails(uverbs.ErrNoDevice, "RDMA netlink failed (operation not permitted)", "--device /dev/infiniband")},
		{"no netlink and a stale node", []fitting{netlink, withStaleNode},
			openFails(uverbs.ErrNoNode, "231:223, a device that is gone", "--device")},
		{"no netlink of any kind", []fitting{asNobody, refusing(refusal{anyNetlink: unix.EAFNOSUPPORT})},
			func(t *testing.T, links []rxe.Link) {
				a := openFor(t, links[0].LinkLocal.String())
				require.NoError(t, exchange(t, a, a, links[0].LinkLocal.String()))
			}},
		{"no ioctl with sysfs", []fitting{asNobody, ioctl, withSysfs}, func(t *testing.T, links []rxe.Link) {
			worksAs("rxe0", uverbs.RouteWrite)(t, links)
			_, err := scm.Open("", &scm.Config{CommandRoute: uverbs.RouteIoctl})
			expect(t, err, fs.ErrPermission, "RDMA ioctl", "seccomp")
		}},
		{"no ioctl", []fitting{asNobody, ioctl}, func(t *testing.T, _ []rxe.Link) {
			a := open(t, "", nil)
			const remedy = "allow the ioctl or mount /sys"
			expect(t, exchange(t, a, a, "localhost"), fs.ErrPermission, "RDMA ioctl: operation not permitted", remedy)
			_, err := scm.OpenFor(t.Context(), "localhost:1", nil)
			expect(t, err, fs.ErrPermission, remedy)
		}},
		{"neither with sysfs", []fitting{asNobody, both, withSysfs}, worksAs("rxe0", uverbs.RouteWrite)},
		{"neither", []fitting{asNobody, both},
			openFails(errors.ErrUnsupported, "uverbs0", "allow RDMA netlink or the RDMA ioctl, or mount /sys")},
	})
}
