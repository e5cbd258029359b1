package rc

import (
	"cmp"
	"errors"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/uverbs"
)

// Config holds an endpoint's options. Nil and zero fields mean the defaults,
// with which an endpoint pins 80 KiB.
type Config struct {
	_ [0]func()

	// MaxMessage is the largest message for Send and Recv, in bytes. The
	// default is 4096. The endpoint pins RecvDepth + 4 times as much, which
	// may be at most half of the memory that the host or its cgroup has left to pin.
	MaxMessage int
	// SendDepth is how many operations can be in flight. The default is 15.
	// On some devices one less than a power of two wastes the least.
	SendDepth int
	// RecvDepth is how many messages can arrive before Recv takes one. A peer
	// that sends more is held back, and loses nothing. The default is 15.
	RecvDepth int
	// ReadDepth is how many reads and atomics each side may have at the other
	// at once, if the peer agrees. The default is 16, or the device's limit.
	ReadDepth int
	// MaxParts is how many parts a Buffer from [Join] may have in one operation.
	// The default is 8, or the device's limit.
	MaxParts int
	// MTU caps the packet size. The default is the port's.
	MTU uverbs.MTU

	// UserReceives leaves it to the caller to supply the receive buffers, with
	// RecvInto or PostRecv, so that nothing is copied. Recv then fails.
	UserReceives bool
	// PrivatePD gives the endpoint a protection domain of its own, so that
	// what it shares is closed to all other peers, even if they guess the key.
	PrivatePD bool

	// Group, if set, makes the endpoint a member of it, which pins no buffers of
	// its own. It must be of the endpoint's PD. MaxMessage is then at most the
	// group's, which is also its default, and RecvDepth means nothing. A member can
	// have neither UserReceives nor PrivatePD.
	Group *Group

	// Wait is how calls wait. The default is uverbs.WaitAuto.
	Wait uverbs.WaitMode
	// AckTimeout is how long a packet waits for its acknowledgement, rounded
	// up to 4.096 µs times a power of two. The seventh time in a row fails the
	// connection; on a ConnectX, the eighth. The default outlasts 6 s of loss: it
	// is 1.07 s on a ConnectX, and 2.15 s on soft-RoCE, or under cma the path's if
	// that is longer. A lost last packet delays its message by that long.
	AckTimeout time.Duration
	// ProbeTimeout bounds the empty write with which a dialer proves the RDMA
	// path. The default is 5 s, and a negative value sends no probe.
	ProbeTimeout time.Duration
	// Linger bounds how long Close waits for what was sent to arrive. The
	// default is 5 s, and a negative value does not wait.
	Linger time.Duration
	// TrafficClass is the IP traffic class of the packets: DSCP and ECN.
	TrafficClass uint8

	defaultAckTimeout bool
}

const (
	// How many of the largest messages Send can have in flight.
	stagedMessages = 4
	largestMessage = 1 << 30
	defaultMessage = 4096
)

// withDefaults checks cfg against the device and returns a completed copy.
func (cfg *Config) withDefaults(dev uverbs.DeviceAttr, port uverbs.PortAttr, quirks provider.Quirks) (Config, error) {
	var c Config
	if cfg != nil {
		c = *cfg
	}
	if g := c.Group; g != nil {
		if err := g.checkMember(&c); err != nil {
			return c, err
		}
		c.MaxMessage, c.Wait = cmp.Or(c.MaxMessage, g.cfg.MaxMessage), cmp.Or(c.Wait, g.cfg.Wait)
	}
	maxReads := min(dev.MaxReadsIn, dev.MaxReadsOut, 255)
	c.MaxMessage = cmp.Or(c.MaxMessage, defaultMessage)
	c.SendDepth = cmp.Or(c.SendDepth, 15)
	c.RecvDepth = cmp.Or(c.RecvDepth, 15)
	c.ReadDepth = cmp.Or(c.ReadDepth, min(16, maxReads))
	c.MaxParts = cmp.Or(c.MaxParts, min(8, dev.MaxSGE))
	c.MTU = cmp.Or(c.MTU, port.ActiveMTU)
	c.defaultAckTimeout = c.AckTimeout == 0
	if quirks.Has(provider.EarlyFirstRetry) { // five whole waits must last 6 s
		c.AckTimeout = cmp.Or(c.AckTimeout, 2*time.Second)
	}
	c.AckTimeout = cmp.Or(c.AckTimeout, time.Second)
	c.ProbeTimeout = cmp.Or(c.ProbeTimeout, 5*time.Second)
	c.Linger = cmp.Or(c.Linger, 5*time.Second)

	maxDepth := min(dev.MaxQPDepth, dev.MaxCQSize/2)
	err := errors.Join(
		queue.InRange("MaxMessage", c.MaxMessage, 1, largestMessage),
		queue.InRange("SendDepth", c.SendDepth, 1, maxDepth),
		queue.InRange("RecvDepth", c.RecvDepth, 1, maxDepth),
		queue.InRange("ReadDepth", c.ReadDepth, 0, maxReads),
		queue.InRange("MaxParts", c.MaxParts, 1, dev.MaxSGE),
		queue.InRange("Wait", c.Wait, uverbs.WaitAuto, uverbs.WaitSleep),
		queue.CheckMTU(c.MTU),
		queue.InRange("AckTimeout", c.AckTimeout, time.Microsecond, time.Hour),
	)
	c.MTU = min(c.MTU, port.ActiveMTU)
	return c, err
}

func (cfg *Config) qpCaps(inline int) uverbs.QPCaps {
	caps := uverbs.QPCaps{SendDepth: cfg.SendDepth, RecvDepth: cfg.RecvDepth, SendSGEs: cfg.MaxParts, Inline: inline}
	if cfg.UserReceives {
		caps.RecvSGEs = cfg.MaxParts
	}
	return caps
}

// timeoutCode returns the least n for which 4.096 µs << n reaches d.
func timeoutCode(d time.Duration) (n uint8) {
	for n = 1; 4096*time.Nanosecond<<n < d; n++ {
	}
	return n
}
