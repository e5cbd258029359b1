package main

import (
	"fmt"
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"
)

// memlockLimit returns RLIMIT_MEMLOCK, or -1 for no limit, and whether CAP_IPC_LOCK lifts it.
func memlockLimit() (bytes int64, exempt bool, err error) {
	var limit unix.Rlimit
	var caps [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) // on failure, none is set
	err = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return int64(limit.Cur), caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0, err
}

func ownerOf(info fs.FileInfo) string {
	stat := info.Sys().(*syscall.Stat_t)
	return fmt.Sprintf("%d:%d", stat.Uid, stat.Gid)
}
