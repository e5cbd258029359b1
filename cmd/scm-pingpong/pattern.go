package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

const (
	wordSize = 8
	// A prime above maxDepth, so that no ring of buffers gets the same payload
	// twice running.
	patternPeriod = 8191
	// Odd, so that even the first byte of a word differs from the last word's.
	patternStep = 0x9e3779b97f4a7c15
)

var errCorrupt = errors.New("corrupt payload")

// pattern holds every payload of a run. Each is a slice of one table of
// words, and starts one word after the last. So all its words change with each
// iteration, and yet nothing is filled while the clock runs.
type pattern struct {
	table []byte
	size  int
}

func newPattern(size int) *pattern {
	table := make([]byte, (patternPeriod+size/wordSize)*wordSize)
	for rest, word := table, uint64(patternStep); len(rest) > 0; rest, word = rest[wordSize:], word+patternStep {
		binary.LittleEndian.PutUint64(rest, word)
	}
	return &pattern{table, size}
}

// offset returns where in the table the payload of iteration i starts.
func (p *pattern) offset(i int) int { return i % patternPeriod * wordSize }

func (p *pattern) at(i int) []byte { return p.table[p.offset(i):][:p.size] }

func (p *pattern) check(i int, got []byte) error {
	want := p.at(i)
	if bytes.Equal(got, want) {
		return nil
	}
	if len(got) != len(want) {
		return fmt.Errorf("%w in iteration %d: it has %d bytes, not %d", errCorrupt, i, len(got), len(want))
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%w in iteration %d: byte %d is %#02x, not %#02x", errCorrupt, i, at, got[at], want[at])
}

// earlier finds the last iteration before i whose payload got is.
func (p *pattern) earlier(i int, got []byte) (int, bool) {
	for j := i - 1; j >= max(0, i-patternPeriod); j-- {
		if bytes.Equal(got, p.at(j)) {
			return j, true
		}
	}
	return 0, false
}
