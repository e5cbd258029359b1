package rc

// PostedReceives counts the receives that have been posted so far.
func (e *Endpoint) PostedReceives() uint64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.rq.posted
}

// PostedOps counts the operations that have been posted so far.
func (e *Endpoint) PostedOps() uint64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.sq.posted
}

// Endpoint returns the connection under the stream.
func (c *Conn) Endpoint() *Endpoint { return c.e }

// Look is what a blocked call does each time it wakes: it takes frames and
// returns credits. It then sends as much of p as it may, without waiting.
func (c *Conn) Look(p []byte) (sent, readable int, err error) {
	err = c.await(func() (_ bool, err error) {
		sent, err = c.postData(p)
		readable = int(c.in.received - c.in.consumed)
		return true, err
	})
	return sent, readable, err
}

// LoseQP closes the QP behind the endpoint's back, so that its next post fails.
func (e *Endpoint) LoseQP() error { return e.qp.Close() }
