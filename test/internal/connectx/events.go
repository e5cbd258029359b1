package connectx

import (
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// An asyncEvent is an enum ib_event_type.
type asyncEvent uint32

const (
	eventCQError          asyncEvent = 0
	eventQPFatal          asyncEvent = 1
	eventQPRequestError   asyncEvent = 2
	eventQPAccessError    asyncEvent = 3
	eventEstablished      asyncEvent = 4
	eventDeviceFatal      asyncEvent = 8
	eventPortActive       asyncEvent = 9
	eventPortError        asyncEvent = 10
	eventLIDChange        asyncEvent = 11
	eventPKeyChange       asyncEvent = 12
	eventSRQLimitReached  asyncEvent = 15
	eventLastWQEReached   asyncEvent = 16
	eventClientReregister asyncEvent = 17
	eventGIDChange        asyncEvent = 18
)

const completionEventSize, asyncEventSize = 8, 16

func asyncEventBytes(element uint64, event asyncEvent) []byte {
	return le.AppendUint64(le.AppendUint64(nil, element), uint64(event))
}

// An eventFile is a completion channel or an async event file: a pipe whose
// read end only the program has.
type eventFile struct {
	ctx   *context
	kind  Kind
	inode inode
	fd    int // the write end, or -1
	// queue has the events that the program may not have read, of which the first
	// written are in the pipe. The rest wait for room.
	queue   []queuedEvent
	written int
	hungUp  atomic.Bool
}

type queuedEvent struct {
	source *eventSource // nil for an event of the device
	bytes  []byte
}

// An eventSource counts the events of one object in one file.
type eventSource struct {
	file  *eventFile // may be nil
	count uint32
}

// newEventFile returns the caller's descriptor.
func (c *call) newEventFile(x *context, kind Kind) (int, error) {
	m := c.m
	m.reapEventFiles()
	var ends [2]int
	err := unix.Pipe2(ends[:], unix.O_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer closeFD(ends[0])
	var st unix.Stat_t
	_ = unix.Fstat(ends[1], &st)
	_ = unix.SetNonblock(ends[1], true)
	fd := 0
	err = unix.EpollCtl(m.closeWatch, unix.EPOLL_CTL_ADD, ends[1], &unix.EpollEvent{Fd: int32(ends[1])})
	if err == nil {
		fd, err = c.install(ends[0], -1)
	}
	if err != nil {
		closeFD(ends[1])
		return 0, err
	}
	f := &eventFile{ctx: x, kind: kind, inode: inodeOf(&st), fd: ends[1]}
	m.eventFiles[int32(f.fd)] = f
	m.files.Store(f.inode, f)
	if kind == kindAsync {
		x.asyncFiles = append(x.asyncFiles, f)
	}
	return fd, nil
}

type fdResponse struct{ FD uint32 }

func eventFileMaker(kind Kind) func(*call, *responseOnly, *fdResponse) error {
	return func(c *call, _ *responseOnly, resp *fdResponse) error {
		fd, err := c.newEventFile(c.ctx, kind)
		resp.FD = uint32(fd)
		return err
	}
}

// eventFile follows lookup_get_fd_uobject.
func (c *call) eventFile(kind Kind, fd int32) (*eventFile, error) {
	f, _ := c.m.identify(c.trap, fd).(*eventFile)
	if f == nil || f.ctx != c.ctx {
		return nil, unix.EBADF
	}
	if f.kind != kind {
		return nil, unix.EINVAL
	}
	return f, nil
}

func (m *model) reapEventFiles() {
	var closed [64]unix.EpollEvent
	for {
		n, err := unix.EpollWait(m.closeWatch, closed[:], 0)
		if err == unix.EINTR {
			continue
		} else if n <= 0 {
			return
		}
		for _, event := range closed[:n] {
			f := m.eventFiles[event.Fd]
			m.files.Delete(f.inode)
			f.close()
		}
	}
}

func (f *eventFile) close() {
	m := f.ctx.m
	delete(m.eventFiles, int32(f.fd))
	delete(m.backlogged, f)
	_ = unix.EpollCtl(m.closeWatch, unix.EPOLL_CTL_DEL, f.fd, nil)
	closeFD(f.fd)
	f.fd, f.queue, f.written = -1, nil, 0
}

// hangUp lets the program read what is in the pipe, and then nothing more.
func (f *eventFile) hangUp() {
	f.hungUp.Store(true)
	f.close()
}

// exhausted reports whether a read of the caller's descriptor would give EIO.
func (f *eventFile) exhausted(t *trap) bool {
	if !f.hungUp.Load() {
		return false
	}
	fd, err := unix.Open(fmt.Sprintf("/proc/%d/fd/%d", t.tid, int32(t.args[0])), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer closeFD(fd)
	unread, _ := unix.IoctlGetInt(fd, unix.TIOCINQ)
	return unread == 0
}

func (f *eventFile) post(source *eventSource, bytes []byte) {
	if f == nil || f.fd < 0 {
		return
	}
	if source != nil {
		source.count++
	}
	if f.written > 64 {
		unread, _ := unix.IoctlGetInt(f.fd, unix.TIOCINQ)
		f.forgetRead(unread)
	}
	f.queue = append(f.queue, queuedEvent{source, bytes})
	f.flush()
}

// forgetRead drops the events that have left the pipe, which still has unread bytes.
func (f *eventFile) forgetRead(unread int) {
	read := f.written - unread/len(f.queue[0].bytes)
	f.queue, f.written = f.queue[read:], f.written-read
}

func (f *eventFile) flush() {
	for ; f.written < len(f.queue); f.written++ {
		_, err := unix.Write(f.fd, f.queue[f.written].bytes)
		if err == unix.EAGAIN {
			f.ctx.m.backlogged[f] = true
			return
		}
	}
	delete(f.ctx.m.backlogged, f)
}

// withdraw follows ib_uverbs_release_uevent: it takes the source's unread events
// out of the file, so that count is the number that the program has read.
func (s *eventSource) withdraw() {
	f, own := s.file, func(e queuedEvent) bool { return e.source == s }
	if s.count == 0 || !slices.ContainsFunc(f.queue, own) {
		return
	}
	reader, err := unix.Open(fmt.Sprintf("/proc/self/fd/%d", f.fd), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		logf("reopen an event file: %v", err)
		return
	}
	defer closeFD(reader)
	unread, _ := unix.Read(reader, make([]byte, f.written*asyncEventSize))
	f.forgetRead(max(unread, 0))
	before := len(f.queue)
	f.queue, f.written = slices.DeleteFunc(f.queue, own), 0
	s.count -= uint32(before - len(f.queue))
	f.flush()
}

func (o *object) raise(event asyncEvent) {
	o.async.file.post(&o.async, asyncEventBytes(o.userHandle, event))
}
