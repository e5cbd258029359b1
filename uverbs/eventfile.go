package uverbs

import (
	"errors"
	"os"
	"runtime"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// eventFile is a completion channel or an async event file, with the goroutine
// that reads it from Go's netpoller.
type eventFile struct {
	fd            int
	file          *os.File
	closing, done chan struct{}
}

// readEvents takes fd over, even when it fails, and hands each event to dispatch.
// If a read fails, as it does after the device's removal, it calls fail.
func readEvents[E abi.AsyncEvent | abi.CompEvent](fd int, dispatch func(E), fail func(string)) (*eventFile, error) {
	// os.NewFile uses the netpoller only for a descriptor that is already non-blocking.
	if err := sys.SetNonblock(fd); err != nil {
		_ = sys.Close(fd)
		return nil, err
	}
	f := &eventFile{fd, os.NewFile(uintptr(fd), "rdma events"), make(chan struct{}), make(chan struct{})}
	go func() {
		defer close(f.done)
		event := new(E)
		_, err := f.file.Read(abi.Bytes(event)) // one read gives one event
		for ; err == nil; _, err = f.file.Read(abi.Bytes(event)) {
			dispatch(*event)
		}
		if !errors.Is(err, os.ErrClosed) {
			fail(err.Error())
		}
		// The device stays reachable until it is closed: the collector panics
		// at a runtime.Pinner that is dropped with its memory pinned.
		<-f.closing
		runtime.KeepAlive(dispatch)
	}()
	return f, nil
}

func (f *eventFile) close() {
	if f != nil {
		close(f.closing)
		_ = f.file.Close()
		<-f.done
	}
}
