package mlx5_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	// checkedSize is the part of a host's memory whose contents a program predicts.
	// The network headers of datagrams go after it.
	checkedSize = 32 << 10
	memorySize  = checkedSize + 4096
	// constantSize is the part of it that nothing writes. Inline data comes from
	// there, because it is copied before earlier requests have run.
	constantSize = 4096

	remoteAccess = uverbs.AccessRemoteWrite | uverbs.AccessRemoteRead | uverbs.AccessRemoteAtomic

	answerTimeout = time.Minute
)

// A step is one instruction, with all that followed from it.
type step struct {
	Host        int
	Instruction string
	Answer      []uint64
	Events      []model.Event
}

// A host is an interpreter on a device of its own, as a program sees it.
type host struct {
	program *program
	index   int
	process *exec.Cmd
	input   io.WriteCloser
	output  *os.File
	answers *bufio.Reader
	staged  strings.Builder

	port       model.Port
	address    uint64
	memory     []byte // what the interpreter's should hold
	lkey, rkey uint32
	shared     ring // the SRQ
	sharedSGEs int
	// want holds the completions that are still to be polled, by their ids.
	want map[uint64]completion
}

func (p *program) startHost(index int, command []string) *host {
	h := &host{program: p, index: index, process: exec.Command(command[0], command[1:]...), want: map[uint64]completion{}}
	var theirs *os.File
	var err error
	h.output, theirs, err = os.Pipe()
	must(err)
	defer theirs.Close()
	h.input, err = h.process.StdinPipe()
	must(err)
	h.process.Stdout, h.process.Stderr, h.answers = theirs, os.Stderr, bufio.NewReader(h.output)
	must(h.process.Start())

	seed := p.random.Uint64()
	h.address, h.memory = 0x12_3456_0000+uint64(index)<<32, make([]byte, memorySize)
	fill(h.memory, seed)
	keys := h.do("open", index, h.address, memorySize, seed, uverbs.AccessLocalWrite|uverbs.AccessMWBind|remoteAccess)
	h.lkey, h.rkey = uint32(keys[0]), uint32(keys[1])
	return h
}

func (h *host) stop() {
	h.do("close")
	must(h.input.Close())
	must(h.process.Wait())
}

// stage queues an instruction that has no answer. An operand is a number, a bool,
// or a slice or struct of those.
func (h *host) stage(name string, operands ...any) {
	h.staged.WriteString(name + decimal(numbers(nil, reflect.ValueOf(operands))) + "\n")
}

func numbers(list []uint64, v reflect.Value) []uint64 {
	switch v.Kind() {
	case reflect.Interface:
		return numbers(list, v.Elem())
	case reflect.Slice:
		for i := range v.Len() {
			list = numbers(list, v.Index(i))
		}
		return list
	case reflect.Struct:
		for _, field := range v.Fields() {
			list = numbers(list, field)
		}
		return list
	case reflect.Bool:
		return append(list, map[bool]uint64{true: 1}[v.Bool()])
	case reflect.Int:
		return append(list, uint64(v.Int()))
	}
	return append(list, v.Uint())
}

// do has the interpreter carry out an instruction, and then the device all that
// it can. So the trace has every store to a register, in a fixed order.
func (h *host) do(name string, operands ...any) []uint64 {
	expect(h.program.Steps == 0 || len(h.program.steps) < h.program.Steps, "the plan has no more steps")
	h.stage(name, operands...)
	s := &step{Host: h.index, Instruction: strings.TrimSpace(h.staged.String())}
	h.program.steps = append(h.program.steps, s)
	_, err := io.WriteString(h.input, h.staged.String())
	must(err)
	h.staged.Reset()
	must(h.output.SetReadDeadline(time.Now().Add(answerTimeout)))
	line, err := h.answers.ReadString('\n')
	must(err)
	for word := range strings.FieldsSeq(line) {
		n, err := strconv.ParseUint(word, 10, 64)
		must(err)
		s.Answer = append(s.Answer, n)
	}
	s.Events = h.program.sync()
	return s.Answer
}

// sync is model.Sync, TakeTrace and TakeViolations in one exchange, on a connection that stays open.
func (p *program) sync() (events []model.Event) {
	_, err := p.control.WriteString("sync\nevents\nviolations\n")
	must(errors.Join(err, p.control.Flush()))
	var violations []string
	for _, into := range []any{nil, &events, &violations} {
		line, err := p.control.ReadBytes('\n')
		must(err)
		answer, ok := bytes.CutPrefix(line, []byte("ok"))
		expect(ok, "the model says %s", line)
		if into != nil {
			must(json.Unmarshal(answer, into))
		}
	}
	expect(len(violations) == 0, "the model saw violations: %q", violations)
	return events
}

// An interpreter answers with a completion's fields, and then its path bits and its
// vendor's error. A program does not predict those two.
const answerFields = 13

type completion struct {
	id, status, qpn, op, flags, length, imm, invalidated, sourceQPN, sourceLID, level uint64
}

// check holds the completions in an answer against those that are wanted, and
// returns their number. It zeroes the fields that the verbs leave undefined.
func (h *host) check(answer []uint64) (count int) {
	for f := answer; len(f) > 0; f = f[answerFields:] {
		want, wanted := h.want[f[0]]
		expect(wanted, "completion %v is not wanted", f[:11])
		delete(h.want, f[0])
		if op := uverbs.CompletionOp(want.op); op < uverbs.CompletedRead || op == uverbs.CompletedBindMW || op == uverbs.CompletedLocalInvalidate {
			f[5] = 0 // the length of a request that brings nothing in
		}
		if f[4]&uint64(uverbs.HasImm) == 0 || want.op < uint64(uverbs.CompletedRecv) {
			f[6] = 0
		}
		if f[4]&uint64(uverbs.HasInvalidatedKey) == 0 {
			f[7] = 0
		}
		if want.sourceQPN == 0 { // not a datagram
			clear(f[8:12])
		}
		if h.port.LID == 0 { // RoCE
			clear(f[9:12])
		}
		if want.status != 0 {
			clear(f[3:12])
		} else {
			f[12] = 0
		}
		got := completion{f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8], f[9], f[10]}
		expect(got == want, "completion %+v should be %+v", got, want)
		count++
	}
	return count
}

// A failure ends a program, by a panic.
type failure string

func expect(ok bool, format string, args ...any) {
	if !ok {
		panic(failure(fmt.Sprintf(format, args...)))
	}
}

func must(err error) { expect(err == nil, "%v", err) }
