// Package remote runs processes at the other end of a byte stream. The host reaches its guest by
// it, and one guest the other.
package remote

import (
	"encoding/gob"
	"io"
	"sync"
	"syscall"

	"github.com/purerdma/purerdma/test/rxe/internal/softroce"
)

// A Command is a program to run.
type Command struct {
	Args []string // Args[0] is looked up in the PATH of Env
	Env  []string
	Dir  string
	// Combined sends both output streams through one pipe, which keeps their order.
	Combined bool
}

// A File is one that a guest wrote.
type File struct {
	Path string
	Data []byte
}

type operation int

const (
	opPing operation = iota
	opStart
	opWrite
	opCloseStdin
	opSignal
	opWire
	opCollect
	opDropFileCaches
	opEnd
)

// A request gets one reply with the same ID. A process is known by the ID that started it.
type request struct {
	ID      int
	Op      operation
	Process int
	Command Command
	Data    []byte
	Signal  syscall.Signal
	Wire    softroce.WireEnd
	Paths   []string
}

type eventKind int

const (
	eventReply eventKind = iota
	eventStdout
	eventStderr
	eventExit
)

type event struct {
	ID     int
	Kind   eventKind
	Err    string
	Data   []byte
	Status syscall.WaitStatus
	Device softroce.Device
	Files  []File
}

// A sender writes whole messages from any goroutine.
type sender[M request | event] struct {
	mu      sync.Mutex
	encoder *gob.Encoder
}

func newSender[M request | event](w io.Writer) *sender[M] {
	return &sender[M]{encoder: gob.NewEncoder(w)}
}

func (s *sender[M]) send(message M) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.encoder.Encode(message)
}
