package main

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestPatternChangesWithEachIteration(t *testing.T) {
	device.Pure(t)
	for _, size := range []int{1, 7, 8, 9, 64} {
		p := newPattern(size)
		for i := range patternPeriod + 2 {
			for at := 0; at < size; at += wordSize {
				require.NotEqual(t, p.at(i)[at], p.at(i + 1)[at], "size %d, byte %d, iteration %d", size, at, i)
			}
		}
	}
}

func TestPatternCatchesEveryWrongByteAndLength(t *testing.T) {
	p := newPattern(21)
	for at := range p.size {
		got := bytes.Clone(p.at(5))
		require.NoError(t, p.check(5, got))
		got[at] ^= 1
		err := p.check(5, got)
		assert.ErrorIs(t, err, errCorrupt)
		assert.ErrorContains(t, err, fmt.Sprintf("iteration 5: byte %d ", at))
		_, found := p.earlier(9, got)
		assert.False(t, found, "a payload with a wrong byte %d passes for an earlier one", at)
	}
	assert.ErrorIs(t, p.check(5, p.at(5)[:20]), errCorrupt)
	j, found := p.earlier(patternPeriod+2, p.at(5))
	assert.True(t, found)
	assert.Equal(t, 5, j)
}
