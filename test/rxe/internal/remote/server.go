package remote

import (
	"encoding/gob"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/purerdma/purerdma/test/rxe/internal/softroce"
)

// A Server carries out one Client's requests.
type Server struct {
	// Cgroups, if set, is the cgroup under which each process gets one of its own.
	Cgroups string
	// Written is the directory that holds the guest's changes to its root.
	Written string

	out *sender[event]

	mu       sync.Mutex
	children map[int]*child

	wireMu sync.Mutex
	wire   softroce.WireEnd
}

// Serve returns when the requests under way are done: with nil after [Client.End], when another
// Client may use the stream, and with an error when the stream has ended.
func (s *Server) Serve(stream io.ReadWriter) error {
	s.out, s.children = newSender[event](stream), map[int]*child{}
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for decoder := gob.NewDecoder(stream); ; {
		var r request
		if err := decoder.Decode(&r); err != nil {
			return err
		}
		if r.Op == opEnd {
			return s.out.send(event{ID: r.ID})
		}
		handlers.Go(func() {
			reply, err := s.handle(r)
			reply.ID = r.ID
			if err != nil {
				reply.Err = err.Error()
			}
			_ = s.out.send(reply)
		})
	}
}

func (s *Server) handle(r request) (reply event, err error) {
	s.mu.Lock()
	target := s.children[r.Process]
	s.mu.Unlock()

	switch r.Op {
	case opStart:
		err = s.start(r.ID, r.Command)
	case opWrite:
		if target == nil {
			return reply, os.ErrProcessDone
		}
		_, err = target.stdin.Write(r.Data)
	case opCloseStdin:
		if target != nil {
			_ = target.stdin.Close()
		}
	case opSignal:
		if target != nil {
			err = target.signal(r.Signal)
		}
	case opWire:
		reply.Device, err = s.setWire(r.Wire)
	case opCollect:
		reply.Files, err = s.collect(r.Paths)
	case opDropFileCaches:
		// The first frees the overlay's entries, which hold those of the host's files.
		for range 2 {
			err = errors.Join(err, os.WriteFile("/proc/sys/vm/drop_caches", []byte("2"), 0))
		}
	}
	return reply, err
}

func (s *Server) start(id int, command Command) error {
	c, err := startChild(command, s.Cgroups, func(kind eventKind, data []byte) {
		_ = s.out.send(event{ID: id, Kind: kind, Data: data})
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.children[id] = c
	go func() {
		status := c.wait()
		s.mu.Lock()
		delete(s.children, id)
		s.mu.Unlock()
		_ = s.out.send(event{ID: id, Kind: eventExit, Status: status})
	}()
	return nil
}

func (s *Server) setWire(end softroce.WireEnd) (softroce.Device, error) {
	s.wireMu.Lock()
	defer s.wireMu.Unlock()
	err := end.Apply(s.wire)
	s.wire = end
	return softroce.Describe(end.Spec().Name), err
}

func (s *Server) collect(paths []string) ([]File, error) {
	var files []File
	for _, root := range paths {
		err := filepath.WalkDir(filepath.Join(s.Written, root), func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			data, err := os.ReadFile(path)
			files = append(files, File{Path: strings.TrimPrefix(path, s.Written), Data: data})
			return err
		})
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return files, nil
}
