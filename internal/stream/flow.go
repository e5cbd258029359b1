package stream

import "fmt"

const (
	// Receives is how many receives a stream keeps posted.
	Receives = 127
	// Frames is how many frame credits it offers. The hello and the FIN need no
	// credit, so each has a receive of its own.
	Frames = Receives - 2
)

// Flow is one side's account of both directions.
//
// A frame needs a credit for itself, which stands for one of the peer's
// receives, and one for each byte of the peer's ring. The last frame credit is
// kept for a frame that returns many, so the two sides cannot both run out.
type Flow struct {
	// Ring is the memory that the peer writes to.
	Ring                 []byte
	FINReceived, FINSent bool

	readAt, unread        int
	owedFrames, owedBytes int // credits that the next frame returns

	peer                      Hello
	sendAt                    int // offset in the peer's ring
	frameCredits, byteCredits int
}

// Frame says where an RDMA write goes, and gives its immediate data.
type Frame struct {
	Addr   uint64
	Key    uint32
	Header Header
}

// Start takes the credits that the peer's hello offers.
func (f *Flow) Start(peer Hello) {
	f.peer, f.frameCredits, f.byteCredits = peer, peer.Frames, peer.Size
}

// wrap reduces an offset that is less than twice size.
func wrap(offset, size int) int {
	if offset >= size {
		return offset - size
	}
	return offset
}

// Accept records a frame of n bytes, or refuses it and changes nothing.
func (f *Flow) Accept(h Header, n int) error {
	size, fin := len(f.Ring), h&headerFIN != 0
	switch {
	case f.FINReceived && (n > 0 || fin):
		return fmt.Errorf("a frame of %d bytes after its FIN", n)
	case n < 0 || n > size-f.unread-f.owedBytes || n > size-wrap(f.readAt+f.unread, size):
		return fmt.Errorf("a frame of %d bytes that overruns the ring", n)
	case f.frameCredits+h.frames() > f.peer.Frames || f.byteCredits+h.bytes() > f.peer.Size:
		return fmt.Errorf("credits for %d frames and %d bytes, more than were sent", h.frames(), h.bytes())
	case fin:
		f.FINReceived = true
	case f.owedFrames == Frames:
		return fmt.Errorf("more than %d frames without credit", Frames)
	default:
		f.owedFrames++
	}
	f.unread += n
	f.frameCredits += h.frames()
	f.byteCredits += h.bytes()
	return nil
}

// Unread returns how many bytes wait in the ring.
func (f *Flow) Unread() int { return f.unread }

// Readable returns the oldest unread bytes that are contiguous.
func (f *Flow) Readable() []byte { return f.Ring[f.readAt:min(f.readAt+f.unread, len(f.Ring))] }

// Consume marks the first n bytes of Readable as read.
func (f *Flow) Consume(n int) {
	f.readAt = wrap(f.readAt+n, len(f.Ring))
	f.unread -= n
	f.owedBytes += n
}

// PeerRing returns the size of the peer's ring.
func (f *Flow) PeerRing() int { return f.peer.Size }

// Writable returns how many bytes the next frame may carry.
func (f *Flow) Writable() int {
	if f.frameCredits <= 1 {
		return 0
	}
	return min(f.byteCredits, f.peer.Size-f.sendAt)
}

// CreditsDue reports whether an empty frame should be sent, to return credits.
func (f *Flow) CreditsDue() bool {
	return f.owedFrames >= Frames/2 && f.frameCredits > 0 ||
		f.owedBytes >= len(f.Ring)/3 && !f.FINReceived && f.frameCredits > 1
}

// Send records and returns a frame of n bytes, which Writable allows, or of none
// if CreditsDue.
func (f *Flow) Send(n int) Frame {
	frame := f.frame(0)
	f.frameCredits--
	f.byteCredits -= n
	f.sendAt = wrap(f.sendAt+n, f.peer.Size)
	return frame
}

// SendFIN records and returns the empty frame that ends this side's stream.
func (f *Flow) SendFIN() Frame {
	f.FINSent = true
	return f.frame(headerFIN)
}

func (f *Flow) frame(flags Header) Frame {
	header := flags | makeHeader(f.owedFrames, f.owedBytes)
	f.owedFrames, f.owedBytes = 0, 0
	return Frame{f.peer.Addr + uint64(f.sendAt), f.peer.Key, header}
}
