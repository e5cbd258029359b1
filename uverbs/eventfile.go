package uverbs

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
)

// eventFile is a completion channel or an async event file, with the goroutine
// that reads it from Go's netpoller.
type eventFile struct {
	fd   int
	file *os.File
	done chan struct{}
}

// readEvents takes fd over, even when it fails, and hands each event to dispatch.
func readEvents[E abi.AsyncEvent | abi.CompEvent](fd int, dispatch func(E)) (*eventFile, error) {
	// os.NewFile uses the netpoller only for a descriptor that is already non-blocking.
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	f := &eventFile{fd, os.NewFile(uintptr(fd), "rdma events"), make(chan struct{})}
	go func() {
		defer close(f.done)
		event := new(E)
		for {
			// One read gives one event. It fails only when the file is closed
			// or the device is gone, which has an event of its own.
			if _, err := f.file.Read(abi.Bytes(event)); err != nil {
				return
			}
			dispatch(*event)
		}
	}()
	return f, nil
}

func (f *eventFile) close() {
	if f != nil {
		_ = f.file.Close()
		<-f.done
	}
}
