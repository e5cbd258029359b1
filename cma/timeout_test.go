package cma

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAPathsTimeoutIsDecodedAndCapped(t *testing.T) {
	for code, want := range map[uint8]time.Duration{0: 4096, 17: 536870912, 22: 17179869184, 31: 17179869184, 255: 17179869184} {
		assert.Equal(t, want, pathTimeout(code), "code %d", code)
	}
}
