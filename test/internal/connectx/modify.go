package connectx

import "golang.org/x/sys/unix"

// An attrMask is a set of enum ib_qp_attr_mask.
type attrMask uint32

const (
	setState attrMask = 1 << iota
	setCurrentState
	setDrainEvent
	setAccess
	setPKey
	setPort
	setQKey
	setPath
	setMTU
	setTimeout
	setRetries
	setRNRRetries
	setRecvPSN
	setInitiatorReads
	setAlternatePath
	setRNRTimer
	setSendPSN
	setResponderReads
	setMigration
	setCaps
	setDestQPN
	standardMask = 1<<iota - 1
)

type (
	// destination is struct ib_uverbs_qp_dest.
	destination struct {
		GID                                                                   gid
		FlowLabel                                                             uint32
		LID, _                                                                uint16
		GIDIndex, HopLimit, TrafficClass, Level, PathBits, Rate, Global, Port uint8
	}
	// modifyRequest is struct ib_uverbs_modify_qp.
	modifyRequest struct {
		Dest, Alternate                                destination
		Handle                                         uint32
		Mask                                           attrMask
		QKey, RecvPSN, SendPSN, DestQPN                uint32
		Access                                         access
		PKeyIndex, AlternatePKeyIndex                  uint16
		State, CurrentState                            qpState
		MTU, Migration, DrainEvent                     uint8
		InitiatorReads, ResponderReads, RNRTimer, Port uint8
		Timeout, Retries, RNRRetries                   uint8
		AlternatePort, AlternateTimeout                uint8
		_                                              [2]byte
	}
)

// transition gives the attributes that a change needs and allows. It is the
// kernel's qp_state_table less what the optab of __mlx5_ib_modify_qp lacks,
// which is every change to SQD.
func transition(kind qpType, from, to qpState) (required, optional attrMask, valid bool) {
	of := func(ud, uc, rc attrMask) attrMask { return [...]attrMask{typeUD: ud, typeUC: uc, typeRC: rc}[kind] }
	const connected = setPath | setMTU | setDestQPN | setRecvPSN
	initial := setPKey | setPort | of(setQKey, setAccess, setAccess)
	running := setCurrentState | of(setQKey, setAccess|setAlternatePath|setMigration, setAccess|setAlternatePath|setMigration|setRNRTimer)
	switch [2]qpState{from, to} {
	case [2]qpState{stateReset, stateInit}:
		return initial, 0, true
	case [2]qpState{stateInit, stateInit}:
		return 0, initial, true
	case [2]qpState{stateInit, stateRTR}:
		return of(0, connected, connected|setResponderReads|setRNRTimer), setPKey | of(setQKey, setAlternatePath|setAccess, setAlternatePath|setAccess), true
	case [2]qpState{stateRTR, stateRTS}:
		return setSendPSN | of(0, 0, setTimeout|setRetries|setRNRRetries|setInitiatorReads), running, true
	case [2]qpState{stateRTS, stateRTS}, [2]qpState{stateSQD, stateRTS}:
		return 0, running, true
	case [2]qpState{stateSQE, stateRTS}:
		return 0, of(setCurrentState|setQKey, setCurrentState|setAccess, 0), true
	}
	return 0, 0, to == stateReset || to == stateError && from != stateReset
}

func modifyQPExtended(c *call, req *struct {
	Base         modifyRequest
	RateLimit, _ uint32
}, resp *struct{ _, Length uint32 }) error {
	c.request, resp.Length = &req.Base, c.responseLength
	return modifyQP(c, &req.Base, nil)
}

// modifyQP follows modify_qp, _ib_modify_qp and mlx5_ib_modify_qp.
func modifyQP(c *call, req *modifyRequest, _ *nothing) error {
	has := func(mask attrMask) bool { return req.Mask&mask != 0 }
	if has(^attrMask(standardMask)) {
		return unix.EOPNOTSUPP
	}
	q, err := lookup[qp](c, kindQP, req.Handle)
	if err != nil {
		return err
	}
	from := q.kernelState
	if has(setCurrentState) {
		from = req.CurrentState
	}
	to := from
	if has(setState) {
		to = req.State
	}
	d := c.dev
	switch {
	case from > stateError || to > stateError, has(setPort) && d.port(req.Port) == nil:
		return unix.EINVAL
	case has(setPath) && (d.port(req.Dest.Port) == nil || to == stateRTR && d.port(req.Dest.Port) != q.port):
		return unix.EINVAL
	case has(setAlternatePath) && (d.layer == RoCE || d.port(req.AlternatePort) == nil || req.AlternatePort != req.Alternate.Port):
		return unix.EINVAL
	case has(setQKey) && req.QKey >= 1<<31 && !c.privileged(unix.CAP_NET_RAW):
		return unix.EPERM
	}
	var resolved path
	if has(setPath) {
		resolved, err = c.resolvePath(req.Dest)
		if err != nil {
			return err
		}
	}
	var driver struct {
		CompMask, _ uint32
		_, Reserved uint16
		_           uint32
	}
	if clean := c.driverRequest(&driver); len(c.driverIn) > 0 && len(c.driverIn) < 16 {
		return c.refuse(unix.EINVAL, "%d bytes of driver data", len(c.driverIn))
	} else if !clean || driver.CompMask != 0 || driver.Reserved != 0 {
		return c.refuse(unix.EOPNOTSUPP, "reserved fields are set")
	}
	required, optional, valid := transition(q.kind, from, to)
	switch {
	case !valid, req.Mask&required != required, has(^(required | optional | setState)):
		return unix.EINVAL
	case has(setPKey) && int(req.PKeyIndex) >= len(d.ports[0].pkeys), has(setMTU) && (req.MTU < mtu256 || req.MTU > mtu4096):
		return unix.EINVAL
	case has(setInitiatorReads) && req.InitiatorReads > maxReadsAtomics, has(setResponderReads) && req.ResponderReads > maxReadsAtomics:
		return unix.EINVAL
	case has(setPath) && req.Dest.Rate != 0 && (req.Dest.Rate < 2 || req.Dest.Rate > 23): // mlx5r_ib_rate
		return unix.EINVAL
	case to != stateReset && to != stateError && d.state == broken:
		return unix.EIO
	case to != stateReset && to != stateError && from != q.state:
		return unix.EINVAL // the firmware's "bad QP state"
	}
	q.store(req, resolved)
	q.kernelState = to
	q.enter(to)
	return nil
}

// store keeps as many bits of each attribute as the device's QP context has.
func (q *qp) store(req *modifyRequest, resolved path) {
	a := &q.attr
	for mask, set := range map[attrMask]func(){
		setAccess:         func() { a.Access = req.Access & (remoteRead | remoteWrite | remoteAtomic) },
		setPKey:           func() { a.PKeyIndex = req.PKeyIndex },
		setPort:           func() { a.Port, q.port = req.Port, q.ctx.dev.port(req.Port) },
		setQKey:           func() { a.QKey = req.QKey },
		setPath:           func() { a.Dest, q.path = resolved.destination, resolved },
		setMTU:            func() { a.MTU = req.MTU },
		setTimeout:        func() { a.Timeout = req.Timeout & 31 },
		setRetries:        func() { a.Retries = req.Retries & 7 },
		setRNRRetries:     func() { a.RNRRetries = req.RNRRetries & 7 },
		setRNRTimer:       func() { a.RNRTimer = req.RNRTimer & 31 },
		setRecvPSN:        func() { a.RecvPSN = req.RecvPSN & indexMask },
		setSendPSN:        func() { a.SendPSN = req.SendPSN & indexMask },
		setDestQPN:        func() { a.DestQPN = req.DestQPN & indexMask },
		setInitiatorReads: func() { a.InitiatorReads = req.InitiatorReads },
		setResponderReads: func() { a.ResponderReads = req.ResponderReads },
	} {
		if req.Mask&mask != 0 {
			set()
		}
	}
}

func (q *qp) enter(to qpState) {
	switch to {
	case stateReset:
		q.reset()
		return
	case stateError:
		q.fail()
		return
	case stateRTR:
		counter, ok := q.record.load(sendWord)
		if ok && counter != 0 {
			q.violation("the send record is %d before RTS; it must be zeroed at creation and at RESET", counter)
		}
	}
	if q.state == stateSQE {
		q.flushSends()
	}
	q.state = to
}

// allows follows set_qpc_atomic_flags: reads and atomics need responder resources.
func (q *qp) allows(need access) bool {
	return q.attr.Access&need != 0 && (need == remoteWrite || q.attr.ResponderReads > 0)
}

// queryResponse is struct ib_uverbs_query_qp_resp.
type queryResponse struct {
	Dest, _                                        destination
	Caps                                           qpCaps
	QKey, RecvPSN, SendPSN, DestQPN                uint32
	Access                                         access
	PKeyIndex, _                                   uint16
	State, CurrentState                            qpState
	MTU, _, _                                      uint8
	InitiatorReads, ResponderReads, RNRTimer, Port uint8
	Timeout, Retries, RNRRetries, _, _, SignalAll  uint8
	_                                              [5]byte
}

// queryQP follows mlx5_ib_query_qp, which knows nothing of a user's send queue,
// and reads the limits of reads back from their logarithms.
func queryQP(c *call, req *handleRequest, resp *queryResponse) error {
	q, err := lookup[qp](c, kindQP, req.Handle)
	if err != nil {
		return err
	}
	q.kernelState = q.state
	a := &q.attr
	rounded := func(n uint8) uint8 { return uint8(roundUpToPowerOfTwo(uint32(max(n, 1)))) }
	*resp = queryResponse{
		Dest: a.Dest, QKey: a.QKey, RecvPSN: a.RecvPSN, SendPSN: a.SendPSN, DestQPN: a.DestQPN, PKeyIndex: a.PKeyIndex,
		State: q.state, CurrentState: q.state, MTU: a.MTU, InitiatorReads: rounded(a.InitiatorReads), ResponderReads: rounded(a.ResponderReads),
		RNRTimer: a.RNRTimer, Port: a.Port, Timeout: a.Timeout, Retries: a.Retries, RNRRetries: a.RNRRetries, SignalAll: q.signalAll,
		Caps: qpCaps{RecvWRs: q.rq.entries, RecvSGEs: q.rq.stride / segmentSize}, Access: a.Access,
	}
	if q.state >= stateRTR && a.ResponderReads == 0 {
		resp.Access &= remoteWrite
	}
	if q.kind == typeUD && q.state != stateReset {
		resp.MTU = mtu4096
	}
	return nil
}
