package mlx5_test

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"log"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

// An interpreter reads instructions, one a line, each a name and decimal numbers.
// It answers each with a line of numbers, except for send and recv, which only add
// to the next post. This one uses uverbs, and testdata/interpreter.c uses libmlx5.
//
//	open DEVICE ADDRESS SIZE SEED ACCESS   LKEY RKEY of memory that is filled from SEED
//	register OFFSET SIZE ADDRESS ACCESS    LKEY RKEY of a region, which is a second MR in it
//	dmabuf OFFSET SIZE ADDRESS ACCESS      LKEY RKEY of a region in a new dma-buf
//	reregister CHANGES OTHERPD OFFSET SIZE ACCESS   the region's LKEY RKEY
//	gid PORT INDEX                         its two halves
//	digest SIZE                            the FNV-1a hash of the memory's start
//	cq CQ SIZE, resize CQ SIZE             the size
//	srq DEPTH SGES                         the depth
//	limit LIMIT
//	qp QP TYPE CQ CQ SHARED SIGNALALL DEPTH DEPTH SGES SGES INLINE
//	                                       its number, receive depth and SGEs, and inline size
//	modify QP MASK STATE ACCESS QKEY QPN PSN path
//	ah AH path
//	mw TYPE                                its key
//	send COPIES ID OP FLAGS ADDRESS KEY IMM COMPARE OPERAND INLINE sges
//	    and NEWKEY LENGTH ACCESS for a bind, or AH QPN QKEY for a datagram
//	recv COPIES ID sges
//	post_sends QP, post_recvs QP           1, or 0 if the queue is full
//	poll CQ MOST                           the fields of each completion
//	sleep CQ SOLICITED                     arms the CQ
//	wake                                   waits for the event, and polls one completion
//	close_qp QP, close_ah AH, close_cq CQ, close_mw, close_region, close
type interpreter struct {
	route    uverbs.CommandRoute
	line     string
	operands []string

	dev *uverbs.Device
	pd  *uverbs.PD
	mr  *uverbs.MR
	srq *uverbs.SRQ
	mw  *uverbs.MW
	cqs map[int]*uverbs.CQ
	qps map[int]*uverbs.QP
	ahs map[int]*uverbs.AH

	region  *uverbs.MR
	otherPD *uverbs.PD

	shared map[int]bool // by QP
	sends  []uverbs.SendRequest
	recvs  []uverbs.RecvRequest
	woken  chan []uverbs.Completion
}

func interpret(route uverbs.CommandRoute) {
	in := &interpreter{
		route: route, cqs: map[int]*uverbs.CQ{}, qps: map[int]*uverbs.QP{}, ahs: map[int]*uverbs.AH{},
		shared: map[int]bool{}, woken: make(chan []uverbs.Completion, 1),
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		in.line = lines.Text()
		words := strings.Fields(in.line)
		in.operands = words[1:]
		switch name := words[0]; name {
		case "send":
			in.stageSends()
		case "recv":
			in.stageRecvs()
		default:
			fmt.Println(decimal(in.carryOut(name)))
		}
	}
}

func decimal(numbers []uint64) string {
	var text []byte
	for _, n := range numbers {
		text = strconv.AppendUint(append(text, ' '), n, 10)
	}
	return string(text)
}

func (in *interpreter) must(err error) {
	if err != nil {
		log.Fatalf("uverbs: %s: %v", in.line, err)
	}
}

func (in *interpreter) next() uint64 {
	n, err := strconv.ParseUint(in.operands[0], 10, 64)
	in.must(err)
	in.operands = in.operands[1:]
	return n
}

func (in *interpreter) int() int       { return int(in.next()) }
func (in *interpreter) uint32() uint32 { return uint32(in.next()) }

func (in *interpreter) carryOut(name string) (answer []uint64) {
	var err error
	switch name {
	case "open":
		return in.open()
	case "register", "dmabuf", "reregister":
		in.region, err = in.register(name)
		in.must(err)
		return []uint64{uint64(in.region.LKey()), uint64(in.region.RKey())}
	case "close_region":
		err = in.region.Close()
		if in.otherPD != nil {
			err, in.otherPD = errors.Join(err, in.otherPD.Close()), nil
		}
	case "gid":
		entry, err := in.dev.GID(in.int(), in.int())
		in.must(err)
		return []uint64{binary.BigEndian.Uint64(entry.GID[:]), binary.BigEndian.Uint64(entry.GID[8:])}
	case "digest":
		return []uint64{digest(in.mr.Bytes()[:in.int()])}
	case "cq":
		slot := in.int()
		in.cqs[slot], err = in.dev.NewCQ(in.int())
		in.must(err)
		return []uint64{uint64(in.cqs[slot].Size())}
	case "resize":
		cq := in.cqs[in.int()]
		in.must(cq.Resize(in.int()))
		return []uint64{uint64(cq.Size())}
	case "srq":
		in.srq, err = in.pd.NewSRQ(&uverbs.SRQConfig{Depth: in.int(), SGEs: in.int()})
		in.must(err)
		return []uint64{uint64(in.srq.Depth())}
	case "limit":
		err = in.srq.SetLimit(in.int())
	case "qp":
		return in.newQP()
	case "modify":
		err = in.modify()
	case "ah":
		slot := in.int()
		in.ahs[slot], err = in.pd.NewAH(in.path())
	case "mw":
		in.mw, err = in.pd.NewMW(uverbs.MWType(in.next()))
		in.must(err)
		return []uint64{uint64(in.mw.RKey())}
	case "post_sends":
		return in.posted(in.qps[in.int()].PostSend(in.sends...))
	case "post_recvs":
		slot := in.int()
		if in.shared[slot] {
			return in.posted(in.srq.PostRecv(in.recvs...))
		}
		return in.posted(in.qps[slot].PostRecv(in.recvs...))
	case "poll":
		cq, found := in.cqs[in.int()], make([]uverbs.Completion, in.int())
		n, err := cq.Poll(found)
		in.must(err)
		return completionFields(found[:n])
	case "sleep":
		in.sleep(in.cqs[in.int()], []uverbs.WaitMode{uverbs.WaitSleep, uverbs.WaitSolicited}[in.int()])
	case "wake":
		return completionFields(<-in.woken)
	case "close_qp":
		err = in.qps[in.int()].Close()
	case "close_ah":
		err = in.ahs[in.int()].Close()
	case "close_cq":
		err = in.cqs[in.int()].Close()
	case "close_mw":
		err = in.mw.Close()
	case "close":
		err = errors.Join(in.srq.Close(), in.mr.Close(), in.pd.Close(), in.dev.Close())
	default:
		err = errors.New("unknown instruction")
	}
	in.must(err)
	return nil
}

// open maps the memory at a given address, so that WQEs do not differ in theirs.
func (in *interpreter) open() []uint64 {
	var err error
	in.dev, err = uverbs.Open(fmt.Sprint("mlx5_", in.next()), &uverbs.Config{CommandRoute: in.route})
	in.must(err)
	address, size := in.next(), in.int()
	start, err := unix.MmapPtr(-1, 0, unsafe.Add(nil, address), uintptr(size), unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE)
	in.must(err)
	memory := unsafe.Slice((*byte)(start), size)
	fill(memory, in.next())
	in.pd, err = in.dev.NewPD()
	in.must(err)
	in.mr, err = in.pd.Register(memory, uverbs.Access(in.next()))
	in.must(err)
	return []uint64{uint64(in.mr.LKey()), uint64(in.mr.RKey())}
}

func (in *interpreter) register(how string) (_ *uverbs.MR, err error) {
	if how == "reregister" {
		pd, _ := in.pd, in.next()
		if other := in.next() != 0; other {
			if in.otherPD == nil {
				in.otherPD, err = in.dev.NewPD()
				in.must(err)
			}
			pd = in.otherPD
		}
		return pd.Reregister(in.region, in.mr.Bytes()[in.int():][:in.int()], uverbs.Access(in.next()))
	}
	offset, size, address, access := in.next(), in.int(), in.next(), uverbs.Access(in.next())
	if how == "register" {
		return in.pd.RegisterAt(in.mr.Bytes()[offset:][:size], address, access)
	}
	fd, err := unix.MemfdCreate("dma-buf", 0)
	in.must(err)
	defer unix.Close(fd)
	in.must(unix.Ftruncate(fd, int64(offset)+int64(size)))
	return in.pd.RegisterDMABuf(fd, offset, size, address, access)
}

func fill(memory []byte, state uint64) {
	for i := range memory {
		state = state*6364136223846793005 + 1
		memory[i] = byte(state >> 56)
	}
}

func digest(memory []byte) uint64 {
	hash := fnv.New64a()
	hash.Write(memory)
	return hash.Sum64()
}

func (in *interpreter) newQP() []uint64 {
	slot := in.int()
	config := uverbs.QPConfig{Type: uverbs.QPType(in.next()), SendCQ: in.cqs[in.int()], RecvCQ: in.cqs[in.int()]}
	in.shared[slot] = in.next() != 0
	if in.shared[slot] {
		config.SRQ = in.srq
	}
	config.SignalAll = in.next() != 0
	config.Caps = uverbs.QPCaps{SendDepth: in.int(), RecvDepth: in.int(), SendSGEs: in.int(), RecvSGEs: in.int(), Inline: in.int()}
	qp, err := in.pd.NewQP(&config)
	in.must(err)
	in.qps[slot] = qp
	caps := qp.Caps()
	return []uint64{uint64(qp.Number()), uint64(caps.RecvDepth), uint64(caps.RecvSGEs), uint64(caps.Inline)}
}

func (in *interpreter) path() uverbs.Path {
	path := uverbs.Path{Port: in.int()}
	binary.BigEndian.PutUint64(path.GID[:], in.next())
	binary.BigEndian.PutUint64(path.GID[8:], in.next())
	path.GIDIndex, path.LID, path.HopLimit = in.int(), uint16(in.next()), uint8(in.next())
	path.TrafficClass, path.FlowLabel, path.ServiceLevel = uint8(in.next()), in.uint32(), uint8(in.next())
	path.PathBits, path.StaticRate = uint8(in.next()), uint8(in.next())
	return path
}

// modify sets only the fields that the mask selects, as libibverbs passes only those on.
func (in *interpreter) modify() error {
	qp, mask, attr := in.qps[in.int()], uverbs.QPMask(in.next()), uverbs.QPAttr{State: uverbs.QPState(in.next())}
	access, qkey, qpn, psn, path := uverbs.Access(in.next()), in.uint32(), in.uint32(), in.uint32(), in.path()
	for field, set := range map[uverbs.QPMask]func(){
		uverbs.AttrPort:    func() { attr.Port = path.Port },
		uverbs.AttrAccess:  func() { attr.Access = access },
		uverbs.AttrQKey:    func() { attr.QKey = qkey },
		uverbs.AttrPath:    func() { attr.Path, attr.MTU, attr.DestQPN, attr.RecvPSN = path, 1024, qpn, psn },
		uverbs.AttrReadsIn: func() { attr.ReadsIn, attr.RNRTimer = 4, 12 },
		uverbs.AttrSendPSN: func() { attr.SendPSN = psn },
		uverbs.AttrTimeout: func() { attr.ReadsOut, attr.Timeout, attr.Retries, attr.RNRRetries = 4, 14, 6, 7 },
	} {
		if mask&field != 0 {
			set()
		}
	}
	return qp.Modify(attr, mask)
}

func (in *interpreter) sges() []uverbs.SGE {
	sges := make([]uverbs.SGE, in.int())
	for i := range sges {
		sges[i] = uverbs.SGE{Addr: in.next(), Length: in.uint32(), LKey: in.uint32()}
	}
	return sges
}

func (in *interpreter) stageSends() {
	copies := in.int()
	r := uverbs.SendRequest{
		ID: in.next(), Op: uverbs.Op(in.next()), Flags: uverbs.SendFlags(in.next()), RemoteAddr: in.next(),
		RKey: in.uint32(), Imm: in.uint32(), Compare: in.next(), Operand: in.next(),
	}
	if inline := in.next() != 0; inline {
		for _, sge := range in.sges() {
			r.Inline = append(r.Inline, in.mr.Bytes()[sge.Addr-in.mr.Addr():][:sge.Length]...)
		}
	} else {
		r.SGEs = in.sges()
	}
	if r.Op == uverbs.OpBindMW {
		r.Bind = &uverbs.Bind{
			MW: in.mw, MR: in.mr, Offset: int(r.RemoteAddr - in.mr.Addr()), Key: r.RKey,
			NewKey: in.uint32(), Length: in.int(), Access: uverbs.Access(in.next()),
		}
	} else if len(in.operands) > 0 {
		r.AH, r.QPN, r.QKey = in.ahs[in.int()], in.uint32(), in.uint32()
	}
	for range copies {
		in.sends = append(in.sends, r)
		r.ID++
	}
}

func (in *interpreter) stageRecvs() {
	copies := in.int()
	r := uverbs.RecvRequest{ID: in.next(), SGEs: in.sges()}
	for range copies {
		in.recvs = append(in.recvs, r)
		r.ID++
	}
}

func (in *interpreter) posted(err error) []uint64 {
	in.sends, in.recvs = in.sends[:0], in.recvs[:0]
	if errors.Is(err, uverbs.ErrQueueFull) {
		return []uint64{0}
	}
	in.must(err)
	return []uint64{1}
}

// sleep returns when a goroutine sleeps on the CQ, since uverbs arms a CQ only for that.
func (in *interpreter) sleep(cq *uverbs.CQ, mode uverbs.WaitMode) {
	go func() {
		found := make([]uverbs.Completion, 1)
		n, err := cq.Wait(context.Background(), mode, found)
		in.must(err)
		in.woken <- found[:n]
	}()
	awaitSleepers(cq, 1)
}

func completionFields(completions []uverbs.Completion) (fields []uint64) {
	for _, c := range completions {
		fields = append(fields, c.ID, uint64(c.Status), uint64(c.QPN), uint64(c.Op), uint64(c.Flags), uint64(c.Length),
			uint64(c.Imm), uint64(c.InvalidatedKey), uint64(c.SourceQPN), uint64(c.SourceLID), uint64(c.ServiceLevel),
			uint64(c.PathBits), uint64(c.VendorError))
	}
	return fields
}
