package connectx

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// serveControl answers each line of words with a line: "ok", "ok JSON" or "error TEXT".
func (m *model) serveControl(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			logf("control socket: %v", err)
			return
		}
		go func() {
			defer conn.Close()
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				_, _ = conn.Write(append(m.answerControl(lines.Text()), '\n'))
			}
		}()
	}
}

func (m *model) answerControl(line string) []byte {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := &request{m: m, words: strings.Fields(line)}
	act := r.parse()
	if r.err == nil && len(r.words) > 0 {
		r.err = fmt.Errorf("%q is one word too many", r.words[0])
	}
	if r.err == nil {
		r.err = act()
	}
	if r.err != nil {
		return []byte("error " + strings.ReplaceAll(r.err.Error(), "\n", "; "))
	}
	if r.answer == nil {
		return []byte("ok")
	}
	text, _ := json.Marshal(r.answer) // the types of report.go cannot fail
	return append([]byte("ok "), text...)
}

// A request is a line of the control socket.
type request struct {
	m      *model
	words  []string // that are not parsed yet
	err    error    // the first fault in them
	answer any
}

// parse returns what the request asks for, which may be called only if r.err is nil.
func (r *request) parse() func() error {
	m := r.m
	do := func(act func()) func() error { return func() error { act(); return nil } }
	// What was posted before the request happens before it.
	after := func(act func() error) func() error {
		return func() error {
			if m.mode == Running {
				m.pass++
				m.step()
			}
			return act()
		}
	}
	switch verb := next(r, text); verb {
	case "devices":
		return do(func() { r.answer = m.describe() })
	case "counts":
		return do(func() { r.answer = m.counts() })
	case "polls":
		return do(func() { r.answer = m.polls })
	case "leaks":
		return do(func() { m.reap(); r.answer = take(&m.leaks, nil) })
	case "violations":
		return after(do(func() { r.answer = take(&m.violations, nil) }))
	case "drops":
		return after(do(func() { r.answer = take(&m.drops, map[string]int{}) }))
	case "counters":
		return after(m.publishCounters)
	case "events":
		return do(func() { r.answer = take(&m.events, nil) })
	case "trace":
		on := next(r, strconv.ParseBool)
		return do(func() { m.tracing = on })
	case "mode":
		mode := next(r, parseMode)
		return do(func() { m.setMode(mode) })
	case "sync":
		if m.mode == Idle {
			r.err = errors.New("the device is idle")
		}
		return do(m.sync)
	case "reset":
		return do(func() { m.resetFaults(); m.setMode(Running); m.tracing, m.events = false, nil })
	case "fail-creation":
		failure := countdown{next(r, strconv.Atoi), next(r, parseErrno)}
		return do(func() { m.creation = failure })
	case "limit-objects":
		pid, limit := next(r, strconv.Atoi), next(r, strconv.Atoi)
		return do(func() { m.objectLimits[pid] = limit })
	case "fail":
		name, failure := next(r, parseCommand), countdown{next(r, strconv.Atoi), next(r, parseErrno)}
		return do(func() { m.failures[name] = &failure })
	case "delay":
		name, delay := next(r, parseCommand), next(r, time.ParseDuration)
		return do(func() { m.delays[name] = delay })
	case "hold":
		name := next(r, parseCommand)
		return do(func() { m.held[name] = slices.Clip(m.held[name]) }) // the key is the hold
	case "await-held":
		name, n, timeout := next(r, parseCommand), next(r, strconv.Atoi), next(r, time.ParseDuration)
		return func() error { return m.awaitHeld(name, n, timeout) }
	case "release":
		name := next(r, parseCommand)
		return do(func() { m.release(name) })
	case "cut":
		cut := next(r, strconv.ParseBool)
		return after(do(func() { m.cut = cut }))
	case "loss":
		fraction, seed := next(r, parseFraction), next(r, parseUint(64))
		return after(do(func() { m.loss, m.random = fraction, rand.New(rand.NewPCG(seed, 0)) }))
	case "port":
		p, up := r.port(), next(r, strconv.ParseBool)
		return after(func() error { return p.setUp(up) })
	case "lid":
		p, lid := r.port(), next(r, parseUint(16))
		return after(func() error { return p.setLID(uint16(lid)) })
	case "pkey":
		p, index, key := r.port(), next(r, strconv.Atoi), next(r, parseUint(16))
		return after(func() error { return p.setPKey(index, uint16(key)) })
	case "reregister":
		return after(r.port().reregister)
	case "mtu":
		p, bytes := r.port(), next(r, parseUint(16))
		return after(func() error { return p.setMTU(bytes) })
	case "mac":
		p, mac := r.port(), next(r, net.ParseMAC)
		return after(func() error { return p.setMAC(mac) })
	case "add-address":
		p, prefix := r.port(), next(r, netip.ParsePrefix)
		return after(func() error { return p.addAddress(prefix) })
	case "remove-address":
		p, prefix := r.port(), next(r, netip.ParsePrefix)
		return after(func() error { return p.removeAddress(prefix) })
	case "fatal":
		return after(next(r, m.parseDevice).fail)
	case "remove":
		return after(next(r, m.parseDevice).remove)
	case "restore":
		return next(r, m.parseDevice).restore
	default:
		r.err = fmt.Errorf("unknown request %q", verb)
		return nil
	}
}

// next parses the request's next word.
func next[T any](r *request, parse func(string) (T, error)) (value T) {
	if r.err == nil && len(r.words) == 0 {
		r.err = errors.New("a word is missing")
	}
	if r.err == nil {
		value, r.err = parse(r.words[0])
		r.words = r.words[1:]
	}
	return value
}

func text(word string) (string, error) { return word, nil }

func parseUint(bits int) func(string) (uint64, error) {
	return func(word string) (uint64, error) { return strconv.ParseUint(word, 0, bits) }
}

func parseFraction(word string) (float64, error) {
	fraction, err := strconv.ParseFloat(word, 64)
	if err != nil || fraction < 0 || fraction > 1 {
		return 0, fmt.Errorf("%q is no fraction from 0 to 1", word)
	}
	return fraction, nil
}

func parseErrno(word string) (unix.Errno, error) {
	n, err := strconv.ParseUint(word, 0, 8)
	return unix.Errno(n), err
}

func parseMode(word string) (Mode, error) {
	if mode := Mode(word); mode == Running || mode == Stepped || mode == Idle {
		return mode, nil
	}
	return "", fmt.Errorf("unknown mode %q", word)
}

func parseCommand(word string) (CommandName, error) {
	name := CommandName(word)
	known := name == "MMAP"
	for _, cmd := range writeCommands {
		known = known || cmd.name == name
	}
	for _, m := range methods {
		known = known || m.name == name
	}
	if !known {
		return "", fmt.Errorf("unknown command %q", word)
	}
	return name, nil
}

func (m *model) parseDevice(word string) (*device, error) {
	for _, d := range m.devices {
		if d.name == word {
			return d, nil
		}
	}
	return nil, fmt.Errorf("unknown device %q", word)
}

func (r *request) port() *port {
	d, number := next(r, r.m.parseDevice), next(r, parseUint(8))
	if r.err != nil {
		return nil
	}
	p := d.port(uint8(number))
	if p == nil || d.state == removed {
		r.err = fmt.Errorf("%s has no port %d", d.name, number)
	}
	return p
}

func (m *model) describe() (devices []DeviceInfo) {
	for _, d := range m.devices {
		if d.state != removed {
			devices = append(devices, d.describe())
		}
	}
	return devices
}

// awaitHeld gives the lock up while it waits.
func (m *model) awaitHeld(name CommandName, n int, timeout time.Duration) error {
	for deadline := time.Now().Add(timeout); len(m.held[name]) < n; {
		if time.Now().After(deadline) {
			return fmt.Errorf("%d are held after %v", len(m.held[name]), timeout)
		}
		m.mu.Unlock()
		time.Sleep(time.Millisecond)
		m.mu.Lock()
	}
	return nil
}
