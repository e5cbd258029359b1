package rc

import (
	"fmt"

	"github.com/purerdma/purerdma/uverbs"
)

// The stream's flow control. All of it runs under Endpoint.mu.
//
// A frame needs a credit for itself, which stands for one of the peer's
// receives, and one for each byte of the peer's ring. The last frame credit is
// kept for a frame that returns many, so the two sides cannot both run dry.

// Slots of the send queue that data leaves to a credit frame and the FIN.
const creditReserve, finReserve = 1, 1

// inbound is the ring that the peer writes to. Its counters only grow.
type inbound struct {
	mr   *uverbs.MR
	ring []byte

	received, consumed, credited uint64
	owedFrames                   int
	fin                          bool
	lent                         bool // WriteTo is reading from the ring, without the lock
}

func (in *inbound) open(pd *uverbs.PD, size int) (err error) {
	in.ring = make([]byte, size)
	in.mr, err = pd.Register(in.ring, uverbs.AccessLocalWrite|uverbs.AccessRemoteWrite)
	return err
}

// readable returns the oldest unread bytes that lie in one piece.
func (in *inbound) readable() []byte {
	rest := in.ring[in.consumed%uint64(len(in.ring)):]
	return rest[:min(len(rest), int(in.received-in.consumed))]
}

// outbound is what we know of the peer's ring.
type outbound struct {
	peer           hello
	sent, credited uint64
	frames         int
	fin            bool
}

// pump takes the frames that have arrived, and returns credits that are due.
func (c *Conn) pump() {
	e := c.e
	for slot := e.rq.oldest(); slot != nil && !c.broken; slot = e.rq.oldest() {
		if err := c.accept(&slot.message); err != nil {
			c.broken = true // what follows a false frame means nothing
			e.end(fmt.Errorf("%w: %w", ErrFraming, err), false)
			return
		}
		e.recycle()
	}
	c.returnCredits()
}

// accept checks a frame against what the peer was allowed, and books it.
func (c *Conn) accept(m *Message) error {
	in, out, h, size := &c.in, &c.out, header(m.Imm), uint64(len(c.in.ring))
	end := in.received + uint64(m.Written)
	switch {
	case !m.IsWrite:
		return fmt.Errorf("a message of %d bytes that is no frame", m.Len)
	case in.fin && (m.Written > 0 || h&headerFIN != 0):
		return fmt.Errorf("a frame of %d bytes after its FIN", m.Written)
	case end-in.credited > size || in.received%size+uint64(m.Written) > size:
		return fmt.Errorf("a frame of %d bytes that overruns the ring", m.Written)
	case out.frames+h.frames() > out.peer.receives || out.credited+uint64(h.bytes()) > out.sent:
		return fmt.Errorf("credits for %d frames and %d bytes, more than were sent", h.frames(), h.bytes())
	case h&headerFIN == 0 && in.owedFrames == streamFrames:
		return fmt.Errorf("more than %d frames without credit", streamFrames)
	}
	in.received = end
	out.frames += h.frames()
	out.credited += uint64(h.bytes())
	if h&headerFIN != 0 {
		in.fin = true
	} else {
		in.owedFrames++
	}
	return nil
}

// canPost tells whether the connection is up, as far as we know.
func (c *Conn) canPost() bool { return c.e.failure == nil && c.e.peerGone == nil && !c.e.closing }

func (c *Conn) returnCredits() {
	in := &c.in
	framesDue := in.owedFrames >= streamFrames/2
	bytesDue := !in.fin && in.consumed-in.credited >= uint64(len(in.ring)/3)
	if (framesDue && c.out.frames > 0 || bytesDue && c.out.frames > 1) && c.e.sq.room() > finReserve && c.canPost() {
		c.out.frames--
		_ = c.postEmpty(0) // the connection keeps the failure for whoever needs it
	}
}

// frame starts the request for the next frame, which returns all that is owed.
func (c *Conn) frame(r *uverbs.SendRequest, flags header) {
	in, peer := &c.in, &c.out.peer
	r.Op, r.RKey, r.RemoteAddr = uverbs.OpWriteImm, peer.key, peer.addr+c.out.sent%uint64(peer.size)
	r.Imm = uint32(flags | makeHeader(in.owedFrames, int(in.consumed-in.credited)))
	in.owedFrames, in.credited = 0, in.consumed
}

func (c *Conn) postEmpty(flags header) error {
	var r uverbs.SendRequest
	c.frame(&r, flags)
	c.e.sq.enter(&r, Buffer{})
	return c.e.ring(r)
}

// postData sends the next frame of p, if the credits allow, and returns its length.
func (c *Conn) postData(p []byte) (int, error) {
	out, q, size := &c.out, &c.e.sq, c.out.peer.size
	// Half the staging ring, so that one half fills while the other travels.
	n := min(len(p), size-int(out.sent-out.credited), size-int(out.sent%uint64(size)), c.cfg.WriteBuffer/2)
	if n == 0 || out.frames <= 1 || q.room() <= creditReserve+finReserve || n > inlineSize && n > q.staging.largest() {
		return 0, nil
	}
	var r uverbs.SendRequest
	c.frame(&r, 0)
	if n <= inlineSize {
		r.Inline = p[:n]
		q.enter(&r, Buffer{})
	} else {
		q.enterCopy(&r, p[:n])
	}
	out.frames--
	out.sent += uint64(n)
	if c.e.ring(r) != nil {
		return 0, c.e.report()
	}
	return n, nil
}
