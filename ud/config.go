package ud

import (
	"cmp"
	"errors"

	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/uverbs"
)

// Config holds an endpoint's options. Nil and zero fields mean the defaults,
// with which an endpoint pins less than 600 KiB.
type Config struct {
	_ [0]func()
	// RecvDepth is how many datagrams can wait for RecvFrom; more are lost.
	// Each takes about 4 KiB. The default is 127.
	RecvDepth int
	// SendDepth is how many calls of SendTo can be in flight. The default is 15.
	SendDepth int
	// MaxPeers caps the peers' records; the one least recently sent to goes
	// first. The default is 4096.
	MaxPeers int
	// MTU caps the payload. The default is the port's.
	MTU uverbs.MTU
	// QKey is the key that datagrams for this endpoint must carry. The default
	// is the connection manager's. Neither a datagram nor scm's handshake tells
	// the sender's own key, so those addresses assume that it is the same;
	// [Addr.WithQKey] says otherwise.
	QKey uint32
	// TrafficClass is the IP traffic class: DSCP and ECN. By default a peer is
	// answered in the class that its datagrams came in. The hop limit is the route's.
	TrafficClass uint8
	// Wait is how calls wait. The default is uverbs.WaitAuto.
	Wait uverbs.WaitMode
}

// A Q_Key with this bit needs privilege, and in a request means "my own".
const controlledQKey = 1 << 31

func (cfg *Config) withDefaults(host *Host, port uverbs.PortAttr) (Config, error) {
	var c Config
	if cfg != nil {
		c = *cfg
	}
	c.RecvDepth = cmp.Or(c.RecvDepth, 127)
	c.SendDepth = cmp.Or(c.SendDepth, 15)
	c.MaxPeers = cmp.Or(c.MaxPeers, 4096)
	c.MTU = cmp.Or(c.MTU, port.ActiveMTU)
	c.QKey = cmp.Or(c.QKey, host.QKey)
	dev := host.PD.Device().Attr()
	maxDepth := min(dev.MaxQPDepth, dev.MaxCQSize/2)
	err := errors.Join(
		queue.InRange("RecvDepth", c.RecvDepth, 1, maxDepth),
		queue.InRange("SendDepth", c.SendDepth, 1, maxDepth),
		queue.InRange("MaxPeers", c.MaxPeers, 1, 1<<30),
		queue.InRange("QKey", c.QKey, 1, controlledQKey-1),
		queue.InRange("Wait", c.Wait, uverbs.WaitAuto, uverbs.WaitSleep),
		queue.CheckMTU(c.MTU),
	)
	c.MTU = min(c.MTU, port.ActiveMTU)
	return c, err
}
