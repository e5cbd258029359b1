package connectx

const scatterLimit = 32 // the largest payload that a 64-byte CQE holds

// respond is a connected QP's handling of a whole message. It returns the requester's status.
func (q *qp) respond(from *qp, w *sendWQE, theirs []span) syndrome {
	if q.state == stateRTR && !take(&q.established, true) {
		q.raise(eventEstablished)
	}
	// Every packet but the last must have exactly the responder's MTU.
	if q.attr.MTU != from.attr.MTU && w.length > mtuBytes(min(q.attr.MTU, from.attr.MTU)) {
		return q.reject(errRemoteRequest)
	}
	e := &cqe{opcode: cqeSend, length: uint32(w.length), solicited: w.solicited, sourceQPN: from.number, sourceLID: from.port.lid, level: from.path.Level & 15}
	switch w.opcode {
	case opSend:
		return q.receive(e, 0, theirs)
	case opSendImmediate:
		e.opcode, e.immediate = cqeSendImmediate, w.immediate
		return q.receive(e, 0, theirs)
	case opSendInvalidate:
		window := q.invalidatable(w.immediate)
		if window == nil {
			return q.reject(errRemoteAccess)
		}
		e.opcode, e.immediate = cqeSendInvalidate, w.immediate
		status := q.receive(e, 0, theirs)
		if status == success {
			window.free, window.qpn = true, anyQP
		}
		return status
	}
	need := map[uint8]access{opWrite: remoteWrite, opWriteImmediate: remoteWrite, opRead: remoteRead, opCompareSwap: remoteAtomic, opFetchAdd: remoteAtomic}[w.opcode]
	if !q.allows(need) || w.atomic() && w.remote.addr%8 != 0 {
		return q.reject(errRemoteRequest)
	}
	// The key of an empty read or write is not checked.
	ours, ok := q.translateAll(q.pd, []segment{w.remote}, w.length, need)
	if !ok {
		return q.reject(errRemoteAccess)
	}
	m, counters := q.ctx.m, &q.port.counters
	switch w.opcode {
	case opWrite:
		counters.writes++
		m.copyPayload(ours, theirs, w.length)
	case opWriteImmediate:
		receive, _, ok := q.takeReceive()
		if !ok {
			counters.outOfBuffer++
			return notReady
		}
		counters.writes++
		m.copyPayload(ours, theirs, w.length)
		e.opcode, e.immediate, e.counter = cqeWriteImmediate, w.immediate, receive.index
		q.complete(q.recvCQ, e)
	case opRead:
		counters.reads++
		m.copyPayload(theirs, ours, w.length)
	default:
		counters.atomics++
		applyAtomic(w, ours, theirs)
	}
	return success
}

// applyAtomic treats memory as in the host's byte order, as a device does for
// which the kernel reports atomics. It is atomic only among the model's requests.
func applyAtomic(w *sendWQE, target, result []span) {
	old := make([]byte, 8)
	move(false, old, target)
	if w.opcode == opFetchAdd {
		move(true, le.AppendUint64(nil, le.Uint64(old)+w.swap), target)
	} else if le.Uint64(old) == w.compare {
		move(true, le.AppendUint64(nil, w.swap), target)
	}
	move(true, old, result)
}

// reject is a NAK that consumes no receive. It fails an RC responder, with an event.
func (q *qp) reject(status syndrome) syndrome {
	if q.kind != typeRC {
		return status
	}
	if status == errRemoteAccess {
		q.raise(eventQPAccessError)
	} else {
		q.raise(eventQPRequestError)
	}
	q.fail()
	return status
}

// receive puts a message of e.length bytes in the next receive. The first
// skipped of them are not written, as for a datagram without a GRH.
func (q *qp) receive(e *cqe, skipped int, payload []span) syndrome {
	w, domain, ok := q.takeReceive()
	if !ok {
		q.port.counters.outOfBuffer++
		return notReady
	}
	fail := func(ours, theirs syndrome) syndrome {
		q.complete(q.recvCQ, &cqe{opcode: cqeResponderError, counter: w.index, syndrome: ours})
		q.fail()
		return theirs
	}
	length, room := uint64(e.length), uint64(0)
	for _, s := range w.segments {
		room += s.length
	}
	if length > room {
		return fail(errLocalLength, errRemoteRequest)
	}
	var target []span
	if q.scatterToCQE && length > 0 && length <= scatterLimit {
		e.scattered = make([]byte, length)
		target = inlineSpan(e.scattered)
	} else {
		target, ok = q.translateAll(domain, w.segments, length, localWrite)
		if !ok {
			return fail(errLocalProtection, errRemoteOperation)
		}
	}
	target = move(false, make([]byte, skipped), target)
	q.ctx.m.copyPayload(target, payload, length-uint64(skipped))
	e.counter = w.index
	q.complete(q.recvCQ, e)
	return success
}
