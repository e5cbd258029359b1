package sys

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// NeighborIsSilent reports whether the kernel has asked for a neighbour's MAC address, and has had no answer.
func NeighborIsSilent(ip netip.Addr, ifindex int) bool {
	header := make([]byte, unix.SizeofNdMsg)
	header[0] = byte(nl.GetIPFamily(ip.AsSlice()))
	binary.NativeEndian.PutUint32(header[4:], uint32(ifindex))
	req := nl.NewNetlinkRequest(unix.RTM_GETNEIGH, 0)
	req.AddRawData(append(header, nl.NewRtAttr(unix.NDA_DST, ip.AsSlice()).Serialize()...))
	replies, _ := req.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNEIGH)
	return len(replies) > 0 && neighborState(replies[0])&unanswered != 0
}

const unanswered = unix.NUD_FAILED | unix.NUD_INCOMPLETE

func neighborState(message []byte) uint16 { return binary.NativeEndian.Uint16(message[8:]) } // ndm_state

// addressAttr reads an attribute of a message that starts with a header of that size.
func addressAttr(message []byte, headerSize int, id uint16) (netip.Addr, bool) {
	attrs, err := ParseNetlink([][]byte{message[min(headerSize, len(message)):]})
	if err != nil {
		return netip.Addr{}, false
	}
	return netip.AddrFromSlice(attrs[0][id])
}

// neighbors is the process's one subscription, which is open while it has watchers.
var neighbors struct {
	opening sync.Mutex // guards socket and done, and comes before calling
	socket  *os.File
	done    chan struct{}

	calling  sync.Mutex // guards watchers, and is held while they are called
	watchers map[*func(netip.Addr, bool)]bool
}

// WatchNeighbors calls changed, until stop is called, when the kernel changes or
// drops its entry for a neighbour. The zero address says that changes were lost.
// Where netlink is refused, changed is never called.
func WatchNeighbors(changed func(ip netip.Addr, reachable bool)) (stop func()) {
	n := &neighbors
	n.opening.Lock()
	defer n.opening.Unlock()
	if n.socket == nil {
		fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
		if err != nil {
			return func() {}
		}
		if unix.Bind(fd, &unix.SockaddrNetlink{Groups: unix.RTMGRP_NEIGH}) != nil {
			_ = unix.Close(fd)
			return func() {}
		}
		n.socket, n.done, n.watchers = os.NewFile(uintptr(fd), "neighbours"), make(chan struct{}), map[*func(netip.Addr, bool)]bool{}
		go readNeighbors(n.socket, n.done)
	}
	n.calling.Lock()
	defer n.calling.Unlock()
	n.watchers[&changed] = true
	return func() {
		n.opening.Lock()
		defer n.opening.Unlock()
		n.calling.Lock()
		delete(n.watchers, &changed)
		n.calling.Unlock()
		if len(n.watchers) == 0 {
			_ = n.socket.Close()
			<-n.done
			n.socket = nil
		}
	}
}

func readNeighbors(socket *os.File, done chan struct{}) {
	defer close(done)
	tell := func(ip netip.Addr, reachable bool) {
		neighbors.calling.Lock()
		defer neighbors.calling.Unlock()
		for changed := range neighbors.watchers {
			(*changed)(ip, reachable)
		}
	}
	for buf := make([]byte, 4096); ; {
		n, err := socket.Read(buf)
		if errors.Is(err, unix.ENOBUFS) {
			tell(netip.Addr{}, false)
		} else if err != nil {
			return
		}
		messages, _ := syscall.ParseNetlinkMessage(buf[:n])
		for _, m := range messages {
			if ip, ok := addressAttr(m.Data, unix.SizeofNdMsg, unix.NDA_DST); ok {
				state := neighborState(m.Data)
				tell(ip, m.Header.Type == unix.RTM_NEWNEIGH && state != unix.NUD_NONE && state&unanswered == 0)
			}
		}
	}
}
