package uverbs_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

func mapAnonymous(size int) []byte {
	return must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))
}

func TestAShortageOfTheDeviceIsNotBlamedOnAnotherLimit(t *testing.T) {
	device.OnlyModel(t, "it makes the device refuse")
	onRoutes(t, func(r *rig) {
		r.sink(1)
		for errno, says := range map[unix.Errno]string{unix.ENOMEM: "this Device has 1 open", unix.EAGAIN: "can see no rdma cgroup"} {
			require.NoError(r, model.FailCreation(1, errno))
			err := errOf(r.pd.Register(make([]byte, 8), 0))
			wantError(r, err, errno, says)
			assert.NotContains(r, err.Error(), "MEMLOCK")
		}
	})
}

func TestAHoleInABufferIsNamed(t *testing.T) {
	device.OnlyRXE(t, "it is about the kernel's pinning")
	onRoutes(t, func(r *rig) {
		page := os.Getpagesize()
		buf := mapAnonymous(2 * page)
		defer func() { assert.NoError(r, unix.Munmap(buf)) }()
		require.NoError(r, unix.Mprotect(buf[page:], unix.PROT_NONE))
		wantError(r, errOf(r.pd.Register(buf, uverbs.AccessLocalWrite)), unix.EFAULT, fmt.Sprintf("%p is mapped with no access", buf[page:]))
	})
}

var withFewMappings = inChild("few mappings", func(t testing.TB, link device.Link) {
	const setting = "/proc/sys/vm/max_map_count"
	usual := must(os.ReadFile(setting))
	defer func() { require.NoError(t, os.WriteFile(setting, usual, 0)) }()
	require.NoError(t, os.WriteFile(setting, []byte("400"), 0))

	r := newRig(t, link, uverbs.RouteAuto)
	var queues []*uverbs.CQ
	cq, err := r.dev.NewCQ(1)
	for ; err == nil; cq, err = r.dev.NewCQ(1) {
		queues = append(queues, cq)
	}
	wantError(t, err, unix.ENOMEM, "vm.max_map_count (400)")
	assert.InDelta(t, 300, strings.Count(string(must(os.ReadFile("/proc/self/maps"))), "\n"), 10)
	require.NoError(t, queues[0].Close())
	require.NoError(t, briefly(r.dev.NewCQ(1)))
	require.NoError(t, r.dev.Close())
})

func TestQueuesLeaveTheRuntimeRoomForMappings(t *testing.T) {
	withFewMappings(t)
}
