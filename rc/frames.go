package rc

import (
	"fmt"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/stream"
)

// Slots of the send queue that data leaves to a credit frame and the FIN.
const creditReserve, finReserve = 1, 1

// takeFrames records the frames that have arrived, and returns credits that are due.
func (c *Conn) takeFrames() {
	q := &c.e.q.Receives
	for r := q.Oldest(); r != nil && !c.broken; r = q.Oldest() {
		var err error
		if r.IsWrite {
			err = c.flow.Accept(stream.Header(r.Imm), int(r.Length))
		} else {
			err = fmt.Errorf("a message of %d bytes that is no frame", r.Length)
		}
		if err != nil {
			c.broken = true // what follows it means nothing
			c.e.end(fmt.Errorf("%w: %w", ErrFraming, err))
			return
		}
		if r.Length > 0 {
			c.e.counters.frames.add(r.Length)
		}
		q.Recycle()
	}
	c.returnCredits()
}

// repost must come before every frame, whose credits stand for the receives that were
// taken. Until then the peer cannot use them, so they are posted together.
func (c *Conn) repost() {
	if q := &c.e.q.Receives; q.Added != q.Posted {
		c.e.postReceives()
	}
}

func request(f stream.Frame) provider.Send {
	return provider.Send{Op: provider.OpWriteImm, RemoteAddr: f.Addr, RKey: f.Key, Imm: uint32(f.Header)}
}

func (c *Conn) returnCredits() {
	if c.flow.CreditsDue() {
		c.sendCredits()
	}
}

func (c *Conn) sendCredits() {
	c.repost()
	if c.e.up && c.e.q.Sends.Room() > finReserve {
		c.e.postUpkeep(request(c.flow.Send(0)))
	}
}

func (c *Conn) sendFIN() {
	c.repost()
	frame := c.flow.SendFIN()
	c.e.changed() // for a Write that is waiting
	if c.e.up {
		c.e.postUnreported(request(frame))
	}
}

// writable returns how many bytes the next frame may carry. That is at most half the
// staging ring, so that one half fills while the other travels. safeWrite yields to a
// large ring at the peer, which the frame credits must be enough to fill.
func (c *Conn) writable() int {
	return min(c.flow.Writable(), c.cfg.WriteBuffer/2, max(c.e.safeWrite, c.flow.PeerRing()/32))
}

// postData sends as much of p as the credits and the send queue allow, and returns
// its length.
func (c *Conn) postData(p []byte) (sent int, err error) {
	c.repost()
	for q := &c.e.q.Sends; sent < len(p) && c.e.up; {
		n := min(len(p)-sent, c.writable())
		if n == 0 || q.Room() <= creditReserve+finReserve || !q.CanCopy(n) {
			break
		}
		f := c.flow.Send(n)
		var r [1]provider.Send
		r[0].Op, r[0].RemoteAddr, r[0].RKey, r[0].Imm, r[0].Inline = provider.OpWriteImm, f.Addr, f.Key, uint32(f.Header), p[sent:][:n]
		if err := c.e.postCopy(&r); err != nil {
			return sent, err
		}
		sent += n
	}
	return sent, nil
}
