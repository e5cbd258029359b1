package uverbs

import "github.com/purerdma/purerdma/internal/abi"

// QPState is a state of a queue pair.
type QPState uint8

// The states. A QP takes receives from StateInit on, and sends from StateRTS on.
const (
	StateReset QPState = iota
	StateInit
	StateRTR
	StateRTS
	StateSQD
	StateSQE
	StateError
)

// String returns the state's usual name, such as "RTS".
func (s QPState) String() string {
	return enumName("QPState", []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}, int(s))
}

// QPMask selects fields of a [QPAttr].
type QPMask uint32

// Each flag selects the field of the same name.
const (
	AttrState       QPMask = 1 << 0
	AttrNotifyDrain QPMask = 1 << 2
	AttrAccess      QPMask = 1 << 3
	AttrPKeyIndex   QPMask = 1 << 4
	AttrPort        QPMask = 1 << 5
	AttrQKey        QPMask = 1 << 6
	AttrPath        QPMask = 1 << 7
	AttrMTU         QPMask = 1 << 8
	AttrTimeout     QPMask = 1 << 9
	AttrRetries     QPMask = 1 << 10
	AttrRNRRetries  QPMask = 1 << 11
	AttrRecvPSN     QPMask = 1 << 12
	AttrReadsOut    QPMask = 1 << 13
	AttrRNRTimer    QPMask = 1 << 15
	AttrSendPSN     QPMask = 1 << 16
	AttrReadsIn     QPMask = 1 << 17
	AttrDestQPN     QPMask = 1 << 20

	everyAttr = AttrState | AttrNotifyDrain | AttrAccess | AttrPKeyIndex | AttrPort | AttrQKey | AttrPath |
		AttrMTU | AttrTimeout | AttrRetries | AttrRNRRetries | AttrRecvPSN | AttrReadsOut | AttrRNRTimer |
		AttrSendPSN | AttrReadsIn | AttrDestQPN
)

var maskNames = []string{
	0: "AttrState", 2: "AttrNotifyDrain", "AttrAccess", "AttrPKeyIndex", "AttrPort", "AttrQKey", "AttrPath",
	"AttrMTU", "AttrTimeout", "AttrRetries", "AttrRNRRetries", "AttrRecvPSN", "AttrReadsOut",
	15: "AttrRNRTimer", "AttrSendPSN", "AttrReadsIn", 20: "AttrDestQPN",
}

// String names the flags that are set.
func (m QPMask) String() string { return flagNames(maskNames, uint32(m)) }

// QPAttr holds the attributes of a queue pair.
type QPAttr struct {
	_     [0]func()
	State QPState
	// Access is what the peer may do through this QP, if an MR allows it too.
	Access    Access
	Port      int
	PKeyIndex uint16
	QKey      uint32
	Path      Path
	MTU       MTU
	DestQPN   uint32
	// The first packet sequence numbers, of 24 bits.
	SendPSN, RecvPSN uint32
	// The most reads and atomics issued, and served, at once.
	ReadsOut, ReadsIn int
	// Timeout waits 4.096 µs << Timeout for an acknowledgement; zero waits for ever.
	Timeout uint8
	// Retries is at most 7, which some devices take as "for ever".
	Retries uint8
	// RNRRetries is how often to try a peer that has no receive posted; 7 is for ever.
	RNRRetries uint8
	// RNRTimer is the code for how long such a peer waits: 1 is 10 µs, 12 is
	// 640 µs, 31 is 491 ms and 0 is 655 ms.
	RNRTimer uint8
	// NotifyDrain asks for EventSQDrained after the move to StateSQD.
	NotifyDrain bool
}

// Modify sets the attributes that mask selects. If a transition is refused,
// the error names what was missing or illegal.
//
// Setting a path takes about a second to fail when the neighbour does not
// answer. The move to StateReset drops the QP's requests and its unpolled
// completions. A move to StateError flushes its requests; some devices flush
// receives posted after that only at another such move.
func (qp *QP) Modify(attr QPAttr, mask QPMask) error {
	var pathFailed bool
	err := qp.obj.command("modify QP", func() error {
		change, err := qp.encode(&attr, mask)
		if err != nil {
			return err
		}
		if mask&AttrState != 0 && attr.State == StateReset {
			err = qp.reset(&change)
		} else {
			err = qp.rings.Modify(&change)
		}
		if err != nil {
			if illegal := qp.diagnose(attr.State, mask); illegal != nil {
				return illegal
			}
			pathFailed = mask&AttrPath != 0
			return err
		}
		if mask&AttrPort != 0 {
			qp.port.Store(uint32(attr.Port))
		}
		if mask&AttrState != 0 {
			qp.state.Store(uint32(attr.State))
		}
		return nil
	})
	if pathFailed {
		return qp.obj.dev.explainPath(&attr.Path, err)
	}
	return err
}

func (qp *QP) reset(change *abi.QPChange) error {
	return qp.path().Reset(func() error {
		err := qp.rings.Modify(change)
		if err == nil {
			qp.state.Store(uint32(StateReset)) // before posts go on
		}
		return err
	})
}

// diagnose checks a refused change against the state that the kernel has.
func (qp *QP) diagnose(to QPState, mask QPMask) error {
	now, err := qp.obj.dev.conn.QueryQP(qp.obj.handle, uint32(AttrState))
	if err != nil {
		return nil
	}
	from := QPState(now.State)
	if mask&AttrState == 0 {
		to = from
	}
	if err = checkTransition(qp.kind, from, to, mask); err == nil && from == StateSQD && now.SQDraining != 0 {
		return invalid("the send queue is still draining; wait for EventSQDrained, or move to ERR")
	}
	return err
}

func (qp *QP) encode(a *QPAttr, mask QPMask) (c abi.QPChange, err error) {
	d := qp.obj.dev
	if unknown := mask &^ everyAttr; unknown != 0 {
		return c, invalid("unknown mask bits %v", unknown)
	}
	const max24 = 1<<24 - 1
	for _, f := range [...]struct {
		bit              QPMask
		value, low, high int
	}{
		{AttrState, int(a.State), 0, int(StateError)},
		{AttrPort, a.Port, 1, d.attr.Ports},
		{AttrDestQPN, int(a.DestQPN), 0, max24},
		{AttrSendPSN, int(a.SendPSN), 0, max24},
		{AttrRecvPSN, int(a.RecvPSN), 0, max24},
		{AttrReadsOut, a.ReadsOut, 0, min(d.attr.MaxReadsOut, 255)},
		{AttrReadsIn, a.ReadsIn, 0, min(d.attr.MaxReadsIn, 255)},
		{AttrTimeout, int(a.Timeout), 0, 31},
		{AttrRetries, int(a.Retries), 0, 7},
		{AttrRNRRetries, int(a.RNRRetries), 0, 7},
		{AttrRNRTimer, int(a.RNRTimer), 0, 31},
	} {
		if mask&f.bit != 0 && (f.value < f.low || f.value > f.high) {
			return c, checkRange(f.bit.String(), f.value, f.low, f.high)
		}
	}
	c = abi.QPChange{
		QP: qp.obj.handle, Mask: uint32(mask), State: uint8(a.State), Access: uint32(a.Access),
		Port: uint8(a.Port), PKeyIndex: a.PKeyIndex, QKey: a.QKey, PathMTU: a.MTU.code(), DestQPN: a.DestQPN,
		SQPSN: a.SendPSN, RQPSN: a.RecvPSN, MaxRdAtomic: uint8(a.ReadsOut), MaxDestRdAtomic: uint8(a.ReadsIn),
		Timeout: a.Timeout, RetryCount: a.Retries, RNRRetry: a.RNRRetries, MinRNRTimer: a.RNRTimer,
	}
	if a.NotifyDrain {
		c.SQDNotify = 1
	}
	if mask&AttrMTU != 0 && !a.MTU.IsValid() {
		return c, invalid("MTU %d is not 256, 512, 1024, 2048 or 4096", a.MTU)
	}
	if mask&AttrPath != 0 {
		c.Dest, err = d.encodePath(&a.Path)
	}
	return c, err
}

// Query returns the QP's attributes as the kernel has them.
func (qp *QP) Query() (attr QPAttr, err error) {
	err = qp.obj.command("query QP", func() error {
		s, err := qp.obj.dev.conn.QueryQP(qp.obj.handle, uint32(everyAttr))
		attr = QPAttr{
			State: QPState(s.State), Access: Access(s.Access), Port: int(s.Port), PKeyIndex: s.PKeyIndex,
			QKey: s.QKey, Path: decodePath(s.Dest), MTU: mtuOf(s.PathMTU), DestQPN: s.DestQPN,
			SendPSN: s.SQPSN, RecvPSN: s.RQPSN, ReadsOut: int(s.MaxRdAtomic), ReadsIn: int(s.MaxDestRdAtomic),
			Timeout: s.Timeout, Retries: s.RetryCount, RNRRetries: s.RNRRetry, RNRTimer: s.MinRNRTimer,
		}
		return err
	})
	return attr, err
}
