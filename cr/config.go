package cr

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/purerdma/purerdma/internal/record"
)

// Config tunes a Poller. A nil Config and zero fields mean the defaults.
// NewPoller copies it.
type Config struct {
	// HandshakeTimeout bounds a handshake: for a dialer from Connect to
	// Confirm, for a listener from the request's arrival to the dialer's
	// confirmation. A client has half of it to send its request. The default
	// is 20 seconds.
	HandshakeTimeout time.Duration

	// MaxPending caps the connections that each Listener holds and Next has
	// not yet returned. At the cap, or out of file descriptors, the oldest
	// one that has sent no request for a second makes room. Valid requests
	// are not dropped for the cap: new ones wait in the kernel's backlog. The
	// default is 1024.
	MaxPending int

	// KeepAlive is about how long the host of a connected RC peer can be
	// unreachable before the record is disconnected. TCP counts it in whole
	// seconds and needs two at least. The default is 30 seconds, and a
	// negative value turns keepalive off.
	KeepAlive time.Duration

	// Logger hears of failed accepts at Warn level, of failed handshakes at
	// Info, and of disconnects and reaped records at Debug. It is called on
	// the poller's goroutine. The default is no logging.
	Logger *slog.Logger

	_ [0]func()
}

func (c *Config) withDefaults() (Config, error) {
	var cfg Config
	if c != nil {
		cfg = *c
	}
	if cfg.HandshakeTimeout < 0 {
		return Config{}, fmt.Errorf("cr: HandshakeTimeout %v is negative: %w", cfg.HandshakeTimeout, os.ErrInvalid)
	}
	if cfg.MaxPending < 0 {
		return Config{}, fmt.Errorf("cr: MaxPending %d is negative: %w", cfg.MaxPending, os.ErrInvalid)
	}
	cfg.HandshakeTimeout = cmp.Or(cfg.HandshakeTimeout, record.HandshakeTimeout)
	cfg.MaxPending = cmp.Or(cfg.MaxPending, record.MaxPending)
	cfg.KeepAlive = cmp.Or(cfg.KeepAlive, record.KeepAlive)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	return cfg, nil
}
