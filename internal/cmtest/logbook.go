package cmtest

import (
	"encoding/json"
	"log/slog"
	"slices"
	"sync"
)

// LogEntry is a line of an adapter's log.
type LogEntry struct {
	Level                    slog.Level
	Msg, Device, Remote, Err string
	Record                   uint64
}

// Logbook keeps what an adapter logs, at every level.
type Logbook struct {
	mu      sync.Mutex
	entries []LogEntry
}

// Logger returns a logger that writes to the book.
func (b *Logbook) Logger() *slog.Logger {
	return slog.New(slog.NewJSONHandler(b, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

// Write takes one line of JSON.
func (b *Logbook) Write(line []byte) (int, error) {
	var entry LogEntry
	if err := json.Unmarshal(line, &entry); err != nil {
		return 0, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.entries = append(b.entries, entry)
	return len(line), nil
}

// Find returns the entries so far that have this message.
func (b *Logbook) Find(msg string) []LogEntry {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(b.entries), func(e LogEntry) bool { return e.Msg != msg })
}
