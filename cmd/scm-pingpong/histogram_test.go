package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestQuantilesAreWithinHalfAPercent(t *testing.T) {
	for _, unit := range []time.Duration{1, time.Microsecond, time.Hour} {
		h := new(histogram)
		for i := range time.Duration(1000) {
			h.add((1000 - i) * unit)
		}
		got, us := h.summary(), float64(unit)/1000
		for _, pair := range [][2]float64{{got.Min, 1}, {got.P50, 500}, {got.Mean, 500.5}, {got.P99, 990}, {got.Max, 1000}} {
			assert.InEpsilon(t, pair[1]*us, pair[0], 0.005, "1 to 1000 times %v gives %+v", unit, got)
		}
	}
	assert.Zero(t, new(histogram).summary())
}

func TestBandsCountEveryDurationOnce(t *testing.T) {
	h := new(histogram)
	for _, d := range []time.Duration{0, 30, 49, 50, 7000, 7001} {
		h.add(d)
	}
	assert.Equal(t, []band{{1, 1}, {50, 2}, {100, 1}, {10000, 2}}, h.bands())
}
