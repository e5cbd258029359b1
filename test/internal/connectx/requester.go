package connectx

import "time"

const (
	requestsPerTurn = 64
	retryForEver    = 7 // as a count of RNR retries
)

// rnrDelays are the values of the RNR timer, in units of 10 µs.
var rnrDelays = [32]time.Duration{
	65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192,
	256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
}

// run gives the QP one turn, and reports whether any request ended.
func (q *qp) run() (progress bool) {
	for range requestsPerTurn {
		if q.state != stateRTS || q.waiting || len(q.sq.posted) == 0 || q.ctx.closed() {
			break
		}
		w := q.sq.posted[0]
		status := q.execute(w)
		if status == notReady || status == noAnswer {
			return progress
		}
		progress = true
		q.finish(status)
		if status != success && q.kind == typeRC {
			q.fail()
		} else if status != success && q.state == stateRTS {
			q.state = stateSQE
		}
	}
	switch q.state {
	case stateRTS:
		if len(q.sq.posted) > 0 && !q.waiting && !q.ctx.closed() {
			q.schedule()
		}
	case stateSQE:
		progress = q.flushSends() || progress
	case stateError:
		progress = q.flushSends() || progress
		progress = q.flushReceives() || progress
	}
	return progress
}

// finish ends the first request. A failed one has a CQE even if it is unsignalled.
func (q *qp) finish(status syndrome) {
	w := q.sq.posted[0]
	q.sq.posted = q.sq.posted[1:]
	if status == success && !w.signalled {
		return
	}
	e := &cqe{opcode: cqeRequest, wqeOpcode: w.opcode, counter: w.index, syndrome: status, length: uint32(w.length)}
	if status != success {
		e.opcode = cqeRequestError
	}
	q.sq.retired = w.index + w.blocks()
	q.complete(q.sendCQ, e)
}

func (q *qp) flushSends() (flushed bool) {
	for len(q.sq.posted) > 0 {
		q.finish(errFlushed)
		flushed = true
	}
	return flushed
}

func (q *qp) flushReceives() bool {
	q.fetchReceives()
	flushed := take(&q.rq.posted, nil)
	for _, w := range flushed {
		q.complete(q.recvCQ, &cqe{opcode: cqeResponderError, counter: w.index, syndrome: errFlushed})
	}
	return len(flushed) > 0
}

// execute makes one attempt at a request. If that leaves it to be done, the QP waits for a retry.
func (q *qp) execute(w *sendWQE) syndrome {
	switch {
	case w.broken:
		return errLocalOperation
	case w.opcode == opNop:
		return success
	case w.opcode == opUMR && q.kind != typeUD:
		return q.changeKey(w)
	case w.timeouts > q.attr.Retries:
		return errRetries
	}
	status := q.parse(w)
	if status != success {
		return status
	}
	need := localRead
	if w.fetches() {
		need = localWrite
	}
	local, ok := q.translateAll(q.pd, w.segments, w.length, need)
	if !ok {
		return errLocalProtection
	}
	if w.inline != nil {
		local = inlineSpan(w.inline)
	}
	switch q.kind {
	case typeUD:
		return q.sendDatagram(w, local)
	case typeUC:
		q.sendUnreliably(w, local)
		return success
	}
	return q.sendReliably(w, local)
}

// advancePSN counts the request's packets, or for a read those of the response.
func (q *qp) advancePSN(w *sendWQE) {
	mtu := mtuBytes(q.attr.MTU)
	q.attr.SendPSN = (q.attr.SendPSN + uint32(max(1, (w.length+mtu-1)/mtu))) & indexMask
}

func (q *qp) sendUnreliably(w *sendWQE, local []span) {
	peer, reason := q.findPeer(w.length)
	q.advancePSN(w)
	if reason == "" && q.ctx.m.loses() {
		reason = dropLoss
	}
	if reason == "" {
		// A UC responder takes the first packet of a message whatever its PSN.
		peer.attr.RecvPSN = q.attr.SendPSN
		switch peer.respond(q, w, local) {
		case success:
			return
		case notReady:
			reason = dropNoReceive
		default:
			reason = dropRefused
		}
	}
	q.drop(reason)
}

func (q *qp) sendReliably(w *sendWQE, local []span) syndrome {
	if w.firstTry.IsZero() {
		w.firstTry = time.Now()
	}
	peer, reason := q.findPeer(w.length)
	if reason != "" {
		q.drop(reason)
		q.retriesForEver = q.attr.Timeout == 0
		if q.retriesForEver {
			q.retryAfter(24 * time.Hour) // without a timer nothing is sent again
		} else {
			w.timeouts++
			q.port.counters.ackTimeouts++
			q.retryAfter(4096 * time.Nanosecond << q.attr.Timeout)
		}
		return noAnswer
	}
	status := peer.respond(q, w, local)
	switch {
	case status == success:
		q.advancePSN(w)
		peer.attr.RecvPSN = q.attr.SendPSN
	case status == notReady && q.attr.RNRRetries != retryForEver && w.rnrNaks == q.attr.RNRRetries:
		return errRNRRetries
	case status == notReady:
		delay := rnrDelays[peer.attr.RNRTimer] * 10 * time.Microsecond
		q.retriesForEver = q.attr.RNRRetries == retryForEver
		if q.retriesForEver { // a long wait must not keep the model busy
			delay = max(delay, min(time.Since(w.firstTry)/sleepFraction, longestSleep))
		}
		w.timeouts = 0
		w.rnrNaks++
		q.retryAfter(delay)
	}
	return status
}
