package main

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestPatternChangesWithEachIteration(t *testing.T) {
	for _, size := range []int{1, 7, 8, 9, 64} {
		p := newPattern(size)
		for i := range patternPeriod + 2 {
			for at := 0; at < size; at += wordSize {
				if p.at(i)[at] == p.at(i + 1)[at] {
					t.Fatalf("size %d: byte %d is the same in iterations %d and %d", size, at, i, i+1)
				}
			}
		}
	}
}

func TestPatternCatchesEveryWrongByteAndLength(t *testing.T) {
	p := newPattern(21)
	for at := range p.size {
		got := bytes.Clone(p.at(5))
		if err := p.check(5, got); err != nil {
			t.Fatal(err)
		}
		got[at] ^= 1
		if err := p.check(5, got); !errors.Is(err, errCorrupt) || !strings.Contains(err.Error(), fmt.Sprintf("iteration 5: byte %d ", at)) {
			t.Errorf("a wrong byte %d gives %v", at, err)
		}
		if j, ok := p.earlier(9, got); ok {
			t.Errorf("a wrong byte %d passes for iteration %d", at, j)
		}
	}
	if err := p.check(5, p.at(5)[:20]); !errors.Is(err, errCorrupt) {
		t.Errorf("a short payload gives %v", err)
	}
	if j, ok := p.earlier(patternPeriod+2, p.at(5)); !ok || j != 5 {
		t.Errorf("iteration 5 is taken for %d, %v", j, ok)
	}
}
