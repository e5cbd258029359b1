package rc

import (
	"io"
	"sync"
)

// WriteTo copies the stream to w until its end, straight from the ring that the
// peer writes to. Reads by other goroutines wait while w.Write runs.
func (c *Conn) WriteTo(w io.Writer) (total int64, err error) {
	for {
		piece, err := c.borrow()
		if err == io.EOF {
			return total, nil
		} else if err != nil {
			return total, c.opError("read", err)
		}
		n, err := c.writeBorrowed(w, piece)
		total += int64(n)
		if err != nil {
			return total, err
		}
	}
}

// borrow waits for bytes, and keeps other readers from them. It takes the lock.
func (c *Conn) borrow() ([]byte, error) {
	c.e.q.Lane.Lock()
	defer c.e.q.Lane.Unlock()
	if err := c.awaitReadable(); err != nil {
		return nil, err
	}
	c.lent = true
	// In thirds, so that the peer refills one while the writer takes the next.
	n := min(len(c.flow.Readable()), len(c.flow.Ring)/3)
	return c.flow.Readable()[:n:n], nil
}

// writeBorrowed takes the lock, and returns the ring even if w panics, as an
// aborted HTTP handler does.
func (c *Conn) writeBorrowed(w io.Writer, piece []byte) (n int, err error) {
	defer func() {
		c.e.q.Lane.Lock()
		defer c.e.q.Lane.Unlock()
		c.lent = false
		c.flow.Consume(n)
		c.returnCredits()
		c.e.changed()
	}()
	n, err = w.Write(piece)
	n = min(max(n, 0), len(piece))
	if n < len(piece) && err == nil {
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
