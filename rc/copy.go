package rc

import (
	"io"
	"sync"
)

// WriteTo copies the stream to w until its end, straight from the ring that the
// peer writes to. Reads by other goroutines wait while w.Write runs.
func (c *Conn) WriteTo(w io.Writer) (total int64, err error) {
	for {
		var piece []byte
		err := c.whenReadable(func() { piece, c.in.lent = c.in.readable(), true })
		if err == io.EOF {
			return total, nil
		} else if err != nil {
			return total, c.opError("read", err)
		}
		// In thirds, so that the peer refills one while w takes the next.
		piece = piece[:min(len(piece), len(c.in.ring)/3)]
		n, err := c.lend(w, piece[:len(piece):len(piece)])
		if total += int64(n); err != nil {
			return total, err
		}
	}
}

// lend takes the ring back even if w panics, as an aborted HTTP handler does.
func (c *Conn) lend(w io.Writer, piece []byte) (n int, err error) {
	defer func() {
		c.e.mu.Lock()
		defer c.e.mu.Unlock()
		c.in.lent = false
		c.in.consumed += uint64(n)
		c.returnCredits()
		c.e.cq.Wake()
	}()
	n, err = w.Write(piece)
	if n = min(max(n, 0), len(piece)); n < len(piece) && err == nil {
		err = io.ErrShortWrite
	}
	return n, err
}

type copyBuffer [64 << 10]byte

var copyBuffers = sync.Pool{New: func() any { return new(copyBuffer) }}

// ReadFrom copies r to the stream until r ends, through a pooled buffer.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	buf := copyBuffers.Get().(*copyBuffer)
	defer copyBuffers.Put(buf)
	// Wrapped, or CopyBuffer would come back here.
	return io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{r}, buf[:])
}
